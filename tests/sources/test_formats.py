"""Telling a source's format and unpacking it, both before Spark starts."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources import compression
from airflow_torch.sources.listing import list_source
from airflow_torch.storage.location import Location

CSV, JSON, CONLL = b"a,b\n1,2\n", b'{"a": 1}\n', b"# c\nAna\tB-PER\n\nran\tO\n"


def archive(members):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as opened:
        for name, content in members.items():
            opened.writestr(name, content)
    return sink.getvalue()


def tar():
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w:gz") as opened:
        opened.addfile(tarfile.TarInfo("a.csv"))
    return sink.getvalue()


def columnar(write):
    write(pa.table({"a": [1]}), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def listed(folder, files, format_name=None):
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return list_source(folder, start=folder, format_name=format_name)[0]


def unpack(content):
    with compression.decompress(io.BytesIO(content), Location("/x")) as stream:
        return stream.read()


PACKERS = {
    "gzip": lambda content: gzip.compress(content[:3]) + gzip.compress(content[3:]),
    "bz2": bz2.compress,
    "zip": lambda content: archive({"d/": "", "d/x.csv": content, "__MACOSX/d/._x.csv": "", ".DS_Store": ""}),
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
}
XLSX = archive({"[Content_Types].xml": "", "xl/workbook.xml": ""})


@pytest.mark.parametrize("packing", PACKERS)
def test_unpacking_goes_by_content_and_has_a_limit(monkeypatch, packing):
    content = PACKERS[packing](CSV * 1000)
    assert compression.detect_compression(content) == packing
    assert unpack(content) == CSV * 1000
    with pytest.raises(DataError, match=f"/x cannot be unpacked as {packing}"):
        unpack(content[:-9])
    monkeypatch.setattr(compression, "MOST_DECOMPRESSED_BYTES", 7999)
    with pytest.raises(DataError, match="/x unpacks to more than 7,999 bytes"):
        unpack(content)


def test_only_a_large_file_is_held_to_a_ratio(monkeypatch):
    bomb = bz2.compress(bytes(100_000))
    assert len(unpack(bomb)) == 100_000
    monkeypatch.setattr(compression, "ANY_RATIO_BYTES", 1000)
    with pytest.raises(DataError, match="500 times the packed size"):
        unpack(bomb)


@pytest.mark.parametrize("packing", ["gzip", "bz2", "zstd"])
def test_a_file_beyond_the_ratio_is_refused_when_it_is_listed(tmp_path, monkeypatch, packing):
    monkeypatch.setattr(compression, "ANY_RATIO_BYTES", 6 << 20)
    with pytest.raises(DataError, match=r"x\.csv unpacks to more than"):
        listed(tmp_path, {"x.csv": PACKERS[packing](b"1,2\n" * (1 << 18)) * 8})


@pytest.mark.parametrize("packing", ["gzip", "zstd"])
def test_only_a_tightly_packed_file_is_unpacked_twice(packing):
    class Counting(io.BytesIO):
        taken = 0

        def read(self, size):
            self.taken += len(chunk := super().read(size))
            return chunk

    for content, times in ((b"".join(b"%d,x\n" % n for n in range(200_000)), 1), (b"1,2\n" * (5 << 20), 2)):
        stream = Counting(PACKERS[packing](content))
        with compression.decompress(stream, Location("/x")) as opened:
            assert b"".join(iter(lambda: opened.read(1 << 16), b"")) == content
        assert stream.taken // len(stream.getvalue()) == times


@pytest.mark.parametrize("packing", PACKERS)
def test_a_remote_stream_can_be_unpacked_again(packing):
    stream = io.BytesIO(PACKERS[packing](CSV))

    def content():
        with compression.decompress(stream, Location("s3://bucket/x")) as opened:
            return opened.read()

    assert (content(), content()) == (CSV, CSV)


def test_a_zip_of_several_files_names_them():
    with pytest.raises(DataError, match=r"holds 2 \(a.csv, b.csv\)"):
        unpack(archive({"a.csv": CSV, "b.csv": CSV}))


FORMATS = [
    ("X.CSV", CSV, "csv"),
    ("x.txt", CSV.decode().encode("utf-16"), "csv"),
    ("x", b"ORCID,PAR1\n1,2\n", "csv"),
    ("x", b"[id],{a}\n1,2\n", "csv"),
    ("x.tsv", b"token\ttag\n" + CONLL, "csv"),
    ("x.zip", archive({"x": CSV}), "csv"),
    ("X.JSONL.GZ", gzip.compress(JSON), "json"),
    ("x.2024", b"\xef\xbb\xbf[\r\n " + JSON + b"]", "json"),
    ("x", bz2.compress(JSON.decode().encode("utf-16")), "json"),
    ("x.csv", JSON, "json"),
    ("x.CoNLL", b"a NN\n", "conll"),
    ("x.annotated", CONLL, "conll"),
    ("part-0", columnar(pq.write_table), "parquet"),
    ("x.csv", columnar(pq.write_table), "parquet"),
    ("000000_0", columnar(pyarrow.orc.write_table), "orc"),
]


@pytest.mark.parametrize(("name", "content", "found"), FORMATS, ids=[f"{n}-{f}" for n, _, f in FORMATS])
def test_the_format_is_told_whatever_the_name(tmp_path, name, content, found):
    assert listed(tmp_path, {name: content}).format == found


@pytest.mark.parametrize(
    ("given", "found"), [("CSV", "csv"), ("jsonl", "json"), ("BINARYFILE", "binaryFile")]
)
def test_a_given_format_wins(tmp_path, given, found):
    assert listed(tmp_path, {"x": CONLL}, given).format == found


REFUSED = [
    ("x.xlsx", XLSX, None, r"workbook \(.xlsx\).*Save the sheet as CSV"),
    ("x.csv", XLSX, None, r"x.csv is an Excel workbook \(.xlsx\).*Save the sheet"),
    ("x.csv", XLSX, "csv", "Excel workbook"),
    ("x.csv", CSV, "xlsx", "is a workbook"),
    ("x.csv", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", None, r"Excel workbook \(.xls\)"),
    ("x.csv", archive({"mimetype": "", "META-INF/manifest.xml": ""}), None, r"workbook \(.ods\)"),
    ("x.csv", b"<!DOCTYPE html><p>Sign in", None, "HTML"),
    ("x.PNG", b"\x89PNG", None, "an image.*format='binaryFile'"),
    ("x.csv.xz", lzma.compress(CSV), None, "xz.*Unpack it"),
    ("x.gz", tar(), None, "a tar archive"),
    ("x.gz", gzip.compress(gzip.compress(CSV)), None, "packed twice"),
    ("x.parquet.gz", gzip.compress(columnar(pq.write_table)), None, "packed parquet"),
    ("x", columnar(pq.write_table), "json", "is a parquet file, not json"),
    ("x.bin", bytes(range(256)), None, "Cannot tell the format"),
]


@pytest.mark.parametrize(("name", "content", "given", "message"), REFUSED, ids=[row[3] for row in REFUSED])
def test_an_unsupported_format_is_refused_by_name(tmp_path, name, content, given, message):
    with pytest.raises(ConfigurationError, match=message):
        listed(tmp_path, {name: content}, given)


def test_a_name_with_an_underscore_is_data_if_its_extension_is_that_of_the_others(tmp_path):
    files = listed(tmp_path, {"_a.txt": CSV, "b.txt": CSV, "_SUCCESS": JSON, "_notes.md": CSV}).files
    assert [entry.location.name for entry in files] == ["_a.txt", "b.txt"]
