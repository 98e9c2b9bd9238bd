"""JSON, CoNLL and binary files through a real Spark."""

import bz2
import gzip
import json
import logging
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from airflow_torch import RepartitionOperator, open_dataset
from airflow_torch.errors import DataError
from airflow_torch.sources.file_reader import FileReader
from airflow_torch.sources.formats import FORMATS, FileFormat
from airflow_torch.sources.listing import Source, list_source
from airflow_torch.spark.errors import translate_spark_errors
from airflow_torch.spark.sources.reading import read_source
from tests.support.conll import zipped
from tests.support.lineage import reported
from tests.support.spark import repartition, spark  # noqa: F401

ROWS = [
    {"id": 2**53 + 1, "a.b `c`": 'é😀 "x"\n', "x": 0.1, "at": {"grid": [[1], []]}, "wide": 2**64 - 1},
    {"id": None, "a.b `c`": "00123", "x": 2, "at": None, "wide": 1},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PRETTY = json.dumps(ROWS, indent=2)
JSON_FORMS = {
    "clean/x.jsonl": LINES.encode(),
    "array/x.json": json.dumps(ROWS).encode(),
    "pretty/X.JSON": PRETTY.encode(),
    "pretty records/x.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "one line/x.json": "".join(map(json.dumps, ROWS)).encode(),
    "bom crlf/x.txt": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "gzip/x.json": gzip.compress(PRETTY.encode()),
    "bzip2/x.jsonl.bz2": bz2.compress(LINES.encode()),
    "zip/x.zip": zipped(LINES),
    "misnamed/x.json.gz": LINES.encode(),
}


def written(folder, files):
    for name, content in files.items():
        (folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "in" / name).write_bytes(content)
    return folder / "in"


@pytest.fixture
def read(spark, tmp_path):  # noqa: F811
    def frame(files, schema=None, format_name=None, **options):
        listings = list_source(written(tmp_path, files), start=tmp_path, format_name=format_name)
        options = {name.lower(): value for name, value in options.items()}
        return read_source(spark, Source({None: listings}, options=options, schema=schema), ordered=True)[
            None
        ]

    return frame


@pytest.mark.usefixtures("spark")
def test_every_form_of_json_gives_the_clean_files_values(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    source = written(tmp_path, {f"form={name}": content for name, content in JSON_FORMS.items()})

    rows = open_dataset(repartition(tmp_path / "w", source=source, shuffle=False)).to_arrow().to_pylist()

    assert rows == [row | {"form": name.partition("/")[0]} for name in sorted(JSON_FORMS) for row in ROWS]
    assert "form=gzip/x.json is JSON: an array, packed" in caplog.text


def test_lineage_has_the_columns_that_only_spark_finds(spark, tmp_path):  # noqa: F811
    def inputs(**arguments):
        (operator := RepartitionOperator(task_id="rows", workspace=tmp_path / "w", **arguments)).execute({})
        return {name: (one.columns, one.rows) for name, one in reported(operator)[0].items()}

    folder = written(tmp_path, dict.fromkeys(("a.json", "b.json"), b'{"x": 1, "y": "a"}'))
    files = sorted(folder.iterdir())
    spark.range(5).createOrReplaceTempView("ids")

    assert inputs(source=files, refine=lambda rows: rows.select("x")) == {
        ("file", str(folder)): ({"x": "bigint", "y": "string"}, None)
    }
    assert inputs(table="ids") == {("spark://local", "default.ids"): ({"id": "bigint"}, 5)}


def test_large_json_lines_are_read_by_several_tasks_and_typed_by_every_record(read):
    lines = [json.dumps({"id": number, "x": 1, "pad": "x" * 5000}) for number in range(1000)]
    frame = read({"x.jsonl": "\n".join([*lines, '{"id": 1000, "x": 0.5}']).encode()})
    rows = frame.selectExpr("id", "x", "spark_partition_id() AS task").collect()
    assert [(row.id, row.x) for row in rows] == [*((number, 1) for number in range(1000)), (1000, 0.5)]
    assert len({row.task for row in rows}) > 1


def test_values_that_arrow_does_not_take_arrive_as_they_are_written(read):
    lines = '{"mixed": 1.5, "empty": {}, "half": "\\ud83d"}\n{"mixed": "a", "empty": null, "half": "b"}'
    assert read({"x.json": lines.encode()}).collect() == [("{}", "?", "1.5"), (None, "b", "a")]


def test_nan_and_infinity_as_python_writes_them(read):
    lines = "\n".join(json.dumps({"x": x}) for x in (1.5, float("nan"), float("-inf")))
    assert [str(row.x) for row in read({"x.json": lines.encode()}).collect()] == ["1.5", "nan", "-inf"]


def test_all_splits_get_the_same_columns(spark, tmp_path):  # noqa: F811
    folder = written(tmp_path, {"train": b'{"x": 0.5, "y": [1]}', "valid": b'{"x": 1}'})
    listings = {name: list_source(name, start=folder, format_name=None) for name in ("train", "valid")}
    for frame in read_source(spark, Source(listings), ordered=False).values():
        assert frame.dtypes == [("x", "double"), ("y", "array<bigint>")]


def test_source_schema_and_options_win(read):
    files = {"x.json": b'{"n": 9007199254740993, "on": "02/01/2024", "other": "\xe9"} {"n": 0.5}'}
    frame = read(files, "n DECIMAL(38, 9), `on` DATE", dateFormat="dd/MM/yyyy", encoding="cp1252")
    assert frame.collect() == [(2**53 + 1, date(2024, 1, 2)), (Decimal("0.5"), None)]
    with pytest.raises(DataError, match=r"has the column 'N', and .* have only 'n'"):
        read(files, "N DOUBLE", encoding="cp1252")


def test_a_value_that_does_not_fit_source_schema_is_shown_even_if_it_is_not_needed(read):
    frame = read({"x.json": '{"a": 1, "b": 2}\n{"b": "é"}'.encode()}, "a INT, b INT")
    with (
        pytest.raises(DataError, match=r'x.json does not fit .*\{"b": "é"\}'),
        translate_spark_errors("read"),
    ):
        frame.where("a > 0").select("a").collect()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("second", "options", "rows"),
    [
        (b'{"a": ', {"mode": "DROPMALFORMED"}, [(1,)]),
        (b'{"a": ', {"mode": "PERMISSIVE"}, [(1, None), (None, '{"a":')]),
        (b'{"a": 2}', {"primitivesAsString": "true"}, [("1",), ("2",)]),
        (b"{a: 2}", {"allowUnquotedFieldNames": "true"}, [(1,), (2,)]),
    ],
)
def test_sparks_other_options(read, second, options, rows):
    assert read({"x.json": b'{"a": 1}\n' + second}, **options).collect() == rows


@pytest.mark.usefixtures("spark")
def test_conll_gives_a_row_for_each_sentence(tmp_path):
    files = {
        "lang=en/a.conll": b"-DOCSTART- -X- O O\n\nAna NNP B-NP B-PER\n# # O O\n \nran VB B-VP O\n",
        "lang=no/b.CONLL.GZ": gzip.compress("# id = 1\r\n#Ås\tB-LOC\r\nja\tO".encode("utf-8-sig")),
    }
    result = repartition(tmp_path / "w", source=written(tmp_path, files), shuffle=False)
    assert [*open_dataset(result).manifest.details["layouts"].values()] == [
        "CoNLL: 4 columns separated by spaces, tokenColumn 0, tagColumn 3",
        "CoNLL: 2 columns separated by tabs, tokenColumn 0, tagColumn 1",
    ]
    assert open_dataset(result).to_arrow().to_pydict() == {
        "tokens": [["Ana", "#"], ["ran"], ["#Ås", "ja"]],
        "tags": [["B-PER", "O"], ["O"], ["B-LOC", "O"]],
        "lang": ["en", "en", "no"],
    }


@pytest.mark.usefixtures("spark")
def test_binary_files_arrive_byte_for_byte(tmp_path):
    files = {"kind=cat/_DSC1.JPG": b"\xff\xd8\xff\0", "kind=dog/a b.png.gz": gzip.compress(b"\x89PNG")}
    source = written(tmp_path, files | {"_SUCCESS": b"{}"})
    result = repartition(tmp_path / "w", source=source, format="binaryFile", shuffle=False)
    table = open_dataset(result).to_arrow()
    assert table.select(["content", "kind"]).to_pydict() == {
        "content": [*files.values()],
        "kind": ["cat", "dog"],
    }


@pytest.mark.usefixtures("spark")
def test_a_colon_in_a_binary_files_name(tmp_path):
    source = written(tmp_path, {"shot 10:30:00.jpg": b"one", "b.png": b"two", "notes.txt": b"three"})
    options = {"pathGlobFilter": "*.{jpg,png}"}
    result = repartition(tmp_path / "w", source=source, format="binaryFile", options=options, shuffle=False)
    rows = open_dataset(result).to_arrow()
    assert rows.select(["path", "content"]).to_pylist() == [
        {"path": f"file:{source}/b.png", "content": b"two"},
        {"path": f"file:{source}/shot 10:30:00.jpg", "content": b"one"},
    ]
    assert rows["modificationTime"].null_count == 0


def test_a_new_format_needs_only_a_reader_and_a_row_in_the_table(read, monkeypatch):
    def open_reader(request):
        counts = {piece.file: 1 for piece in request.files}
        return FileReader(pa.schema({"size": "int64"}), lambda piece: [[pa.array([piece.size])]], counts)

    monkeypatch.setitem(FORMATS, "sizes", FileFormat((), open_reader=open_reader))
    assert read({"n=1/a": b"x", "n=2/b": b"yz"}, format_name="sizes").collect() == [(1, 1), (2, 2)]
