"""Folders of pictures and WebDataset's shards, as people have them. These need no Spark."""

import gzip
import io
import os
import tarfile

import pytest

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.file_reader import ReadReport, ReadRequest
from airflow_torch.sources.images import open_image_reader
from airflow_torch.sources.listing import list_source, unique_files


def written(folder, files):
    """`files` are names, each of which is also its file's content, or contents by name."""
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(files[name] if isinstance(files, dict) else os.fsencode(name))
    return folder


def tar(files):
    """None makes a link."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=tarfile.GNU_FORMAT) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.type = len(content or b""), tarfile.SYMTYPE if content is None else b"0"
            archive.addfile(member, io.BytesIO(content or b""))
    return packed.getvalue()


def read(folder, source=None, **options):
    """The rows by their path in the folder, and the report's details."""
    listings, report = list_source(source or folder, start=folder, format_name="ImageFolder"), ReadReport()
    for listing in listings:
        listing.images.record(report)
    reader = open_image_reader(ReadRequest(files := unique_files(listings), options, report))
    rows = [[column[0].as_py() for column in row] for piece in files for row in reader.read(piece)]
    return {path.partition(f"{folder}/")[2]: tuple(rest) for path, *rest in rows}, report.details


@pytest.mark.parametrize(
    "labels",
    [
        {"cat/1.JPG": "cat", "cat/_DSC2.Jpeg": "cat", "dog/1.png": "dog", "_other/1.webp": "_other"},
        {"cat/1.jpg": "cat", "cat/2024/may/1.jpg": "cat", "dog/images/1.jpg": "dog"},
        {"cat/1.jpg": "cat"},
        {"pets/v2/cat/1.jpg": "cat", "pets/v2/dog/1.jpg": "dog"},
        {
            "train/cat/1.jpg": "cat",
            "train/dog/1.jpg": "dog",
            "Val/cat/1.jpg": "cat",
            "extra/dog/1.jpg": "dog",
        },
        {"seg_train/seg_train/sea/1.jpg": "sea", "seg_test/seg_test/sea/1.jpg": "sea"},
        {"train/1.jpg": "train", "car/1.jpg": "car"},
        {"bullet_train/1.jpg": "bullet_train", "test_tube/1.jpg": "test_tube"},
        {"train/train/1.jpg": "train", "train/car/1.jpg": "car", "test/train/1.jpg": "train"},
        {"007/1.jpg": "007", "7/1.jpg": "7", "a=b/1.jpg": "a=b", "猫 [1]*/50% #?:.jpg": "猫 [1]*"},
        {"cafe\u0301/1.jpg": "café", "café/1.jpg": "café"},
        {"1.jpg": None, "2.jpg": None},
        {"train/1.jpg": None, "test/1.jpg": None},
    ],
)
def test_a_pictures_class_is_its_folder(tmp_path, labels):
    rows, details = read(written(tmp_path, list(labels)))

    assert rows == {name: (label, name.encode()) for name, label in labels.items()}
    assert "left_out" not in details


def test_a_list_or_a_glob_chooses_classes(tmp_path):
    written(tmp_path, ["cat/1.jpg", "cow/1.jpg", "dog/1.jpg"])

    for source in (["cat", "cow"], "c*", "c*/*.jpg"):
        assert [label for label, _ in read(tmp_path, source)[0].values()] == ["cat", "cow"]


def test_a_name_need_not_be_utf8(tmp_path):
    assert read(written(tmp_path, [os.fsdecode(b"caf\xe9/1.jpg")]))[0] == {
        r"caf\xe9/1.jpg": (r"caf\xe9", b"caf\xe9/1.jpg")
    }


def test_what_is_left_out_is_counted_by_reason(tmp_path):
    kept = ["train/cat/1.jpg", "val/cat/1.jpg"]
    hidden = [".DS_Store", "val/cat/Thumbs.db", "val/cat/._1.jpg", "__MACOSX/val/1.jpg", "val/.cache/1.jpg"]
    written(
        tmp_path, [*kept, *hidden, "README.md", "val/cat/2.heic", "cover.png", "test/9.jpg", "val.tar.gz"]
    )

    rows, details = read(written(tmp_path, {"train/cat/2.jpg": b""}))

    assert list(rows) == kept
    assert details["left_out"] == {
        "hidden": 5,
        "of another type": 2,
        "empty": 1,
        "in no class's folder": 2,
        "already unpacked": 1,
    }
    assert f"Files left out as empty: 1, such as {tmp_path}/train/cat/2.jpg." in details["notes"]
    assert "['test', 'train', 'val'] are read as one" in details["notes"][-1]


SAMPLES = {
    "./0.cls": b"0\r\n",
    "./._0.jpg": b"from macOS",
    "./0.jpg": b"a",
    "./0.json": b'{"label": "not this"}',
    "x/1.left.PNG": b"b",
    "x/1.right.png": b"c",
    "x/1.json": b'{"label": 0}',
    "2.jpg": b"d",
    "2.txt": b"a caption",
    "3.cls": b"4",
    "4.jpg": None,
    "../pets/cat/cat.1.jpg": b"e",
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.tar", tar(SAMPLES)),
        ("s.TGZ", gzip.compress(tar(SAMPLES))),
        ("joined.tar", tar(dict(list(SAMPLES.items())[:4])) + tar(dict(list(SAMPLES.items())[4:]))),
    ],
    ids=["plain", "packed", "joined"],
)
def test_a_shards_samples(tmp_path, name, content):
    rows, details = read(written(tmp_path, {name: content}))

    assert rows == {
        f"{name}/0.jpg": ("0", b"a"),
        f"{name}/x/1.left.PNG": ("0", b"b"),
        f"{name}/x/1.right.png": ("0", b"c"),
        f"{name}/2.jpg": (None, b"d"),
        f"{name}/../pets/cat/cat.1.jpg": ("cat", b"e"),
    }
    assert details["left_out"] == {"hidden": 1, "of another type": 1, "without a picture": 1, "a link": 1}
    assert [path.name for path in tmp_path.iterdir()] == [name]


TWO = tar({"0.jpg": b"a" * 512, "1.jpg": b"b" * 512})


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        *((TWO[:end], "not a whole tar file") for end in (100, 700, 1024, 1100, 2048)),
        (TWO[:1024] + b"x" + TWO[1025:], "not a whole tar file"),
        (b"<html>Not found</html>" * 99, "not a whole tar file"),
        (gzip.compress(TWO)[:-9], "cannot be unpacked"),
        (tar({"0.jpg": b"a", "1.jpg": b"b", "0.cls": b"1"}), "do not follow each other"),
        (tar({"0.jpg": b"a", "0.json": b"{"}), r"s\.tar/0\.json holds no label"),
        (tar({"0.jpg": b"a", "0.cls": b"x" * 1001}), "over 1,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_damaged_shard_is_refused(tmp_path, content, complaint):
    with pytest.raises(DataError, match=complaint):
        read(written(tmp_path, {"s.tar": content}))


def test_other_refusals(tmp_path):
    with pytest.raises(DataError, match=r"no picture and no tar shard.*photos\.zip is of another type"):
        read(written(tmp_path, ["photos.zip"]))
    with pytest.raises(ConfigurationError, match="header has no effect"):
        read(written(tmp_path, ["1.jpg"]), header="true")
    os.truncate(tmp_path / "1.jpg", (1 << 30) + 1)
    with pytest.raises(DataError, match="may have 1 GiB"):
        read(tmp_path)
