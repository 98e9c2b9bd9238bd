"""Splitting JSON into records and inferring its columns, without Spark."""

import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_torch.errors import DataError
from airflow_torch.sources.json import records as json_records
from airflow_torch.sources.json.records import LINES, JsonReader
from airflow_torch.sources.json.types import JsonScan
from airflow_torch.sources.pieces import Piece
from airflow_torch.spark.sources.json_files import _check_names
from airflow_torch.storage.location import Location

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('é😀"\\{}[],\n\u2028'),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab}", max_size=2), inner, max_size=3)
    ),
    max_leaves=5,
)
RECORDS = st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("json") / "x.json"

    def store(content):
        size = path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Piece(Location.parse(path), size, {})

    return store


def values(*pieces, encoding="utf-8"):
    """A first pass learns their shape, so that the second gives Arrow whatever it will take."""
    reader, scan = JsonReader(encoding), JsonScan()
    first, second = ([block for piece in pieces for block in reader.blocks(piece, scan)] for _ in range(2))
    found = [[json.loads(line) for lines, _ in one for line in lines.split("\n")] for one in (first, second)]
    assert found[0] == found[1]
    return found[0]


@settings(max_examples=80)
@given(RECORDS, st.data())
def test_any_layout_in_chunks_of_any_size(stored, records, data):
    style = {"indent": data.draw(st.sampled_from([None, 2])), "ensure_ascii": data.draw(st.booleans())}
    gap = data.draw(st.sampled_from([None, "", "\n", "\n\n "]))
    text = json.dumps(records, **style) if gap is None else gap.join(json.dumps(r, **style) for r in records)
    text = text.replace("\n", data.draw(st.sampled_from(["\n", "\r\n", "\r"])))
    encoding = data.draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
    piece = stored(text.encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK", data.draw(st.integers(1, 30)))
        assert values(piece, encoding=encoding if encoding == "utf-16" else "utf-8") == records


@settings(max_examples=40)
@given(RECORDS, st.integers(2, 9), st.sampled_from(["\n", "\r\n"]))
def test_lines_can_be_cut_anywhere(stored, records, count, ending):
    piece = stored("\ufeff" + ending.join(json.dumps(record, ensure_ascii=False) for record in records))
    assert JsonReader().layout(piece) == LINES
    assert values(*piece.cut(count)) == records


def test_records_that_span_lines_are_not_cut_and_never_misread(stored):
    piece = stored('{"a": [\n{"b": 1}\n]}\n' * 3)
    assert JsonReader().layout(piece) != LINES
    with pytest.raises(DataError, match="multiLine"):
        values(*piece.cut(7))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"a": 2,}', r"Expecting property name|trailing comma"),
        ('{"a": ', "Expecting value"),
        ('{"a": 1, "a": 2}', "'a' is there twice"),
        ("oops", "must be an object"),
        ('[{"a": 1}, 3]', "must be an object"),
        ('[{"a": 1}', "ends inside an array"),
        ('{"a": ' + "[" * 100_000, "nests more than 32"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_record_is_shown_with_its_file_and_line(stored, bad, message):
    with pytest.raises(DataError, match=message) as raised:
        values(stored('{"a": 1}\n\n' + bad))
    assert "x.json at line 3" in str(raised.value)
    assert bad.startswith("[") or bad[:5] in str(raised.value)


def test_a_record_that_never_ends_is_refused_at_the_limit(stored, monkeypatch):
    monkeypatch.setattr(json_records, "LONGEST_RECORD", 100)
    assert len(values(stored(json.dumps([{"a": 1}] * 100)))) == 100
    with pytest.raises(DataError, match="record or line of over"):
        values(stored('{"a": "' + "x" * 200))


def after_a_long_run(stored, usual, line):
    """The line lies in a block that Arrow gets first."""
    run = (usual + "\n") * 20_000
    return JsonReader().scan([stored(f"{run}{line}\n{run}")])


@pytest.mark.parametrize(
    ("usual", "line", "kind"),
    [
        ('{"a": 1}', '{"a": 0.5}', pa.float64()),
        ('{"a": 1}', '{"a": 18446744073709551615}', pa.decimal128(38, 0)),
        (
            '{"a": [{"b": 1}]}',
            '{"a": [{"c": "2026-01-01"}]}',
            pa.list_(pa.struct({"b": pa.int64(), "c": pa.string()})),
        ),
        ('{"a": null}', '{"a": [true]}', pa.list_(pa.bool_())),
    ],
)
def test_one_late_value_changes_the_type(stored, usual, line, kind):
    assert after_a_long_run(stored, usual, line).schema() == pa.schema({"a": kind})


def test_late_text_in_a_column_of_nulls_is_seen(stored):
    scan = after_a_long_run(stored, '{"a": null}', '{"a": "x"}')
    scan.merge(JsonReader().scan([stored('{"a": 1}')]))
    assert scan.mixed_paths() == ["'a' (numbers and text)"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 9007199254740993}', "a float would round it"),
        ('{"a": 1, "a": 2}', "line 20,001.*twice"),
        ('{"a": 1} oops {}', "line 20,001.*must be an object"),
        ('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "nests more than 32"),
    ],
    ids=lambda text: text[:20],
)
def test_arrow_lets_no_late_fault_pass(stored, line, message):
    with pytest.raises(DataError, match=message):
        after_a_long_run(stored, '{"a": 0.5}', line).schema()


def test_a_bad_byte_in_a_later_piece_is_named_by_its_line(stored):
    piece = stored(b'{"a": "x"}\n' * 9 + b'{"a": "\xe9"}\n')
    with pytest.raises(DataError, match=r"(?i)line 10\b.*cp1252"):
        values(piece.cut(2)[1])


def schema_of(stored, *records):
    """Each record is scanned apart, as by another task."""
    first, *others = (JsonReader().scan([stored(json.dumps(record))]) for record in records)
    for other in others:
        first.merge(other)
    return first.schema()


@pytest.mark.parametrize(
    ("found", "kind"),
    [
        ([1, None, 2**53 + 1], pa.int64()),
        ([1, 2**64 - 1], pa.decimal128(38, 0)),
        ([0.5, 2**53, 10**20], pa.float64()),
        ([[], [1], None, [0.5, None]], pa.list_(pa.float64())),
        ([{"y": True}, {"x": [[1]]}], pa.struct({"x": pa.list_(pa.list_(pa.int64())), "y": pa.bool_()})),
        ([1, "00123"], pa.string()),
        ([None], pa.string()),
        ([{}], pa.string()),
    ],
)
def test_a_column_gets_a_type_that_holds_every_value(stored, found, kind):
    assert schema_of(stored, *({"a": value} for value in found)) == pa.schema({"a": kind})


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"a": 0.5}, {"a": 2**53 + 1}], r"'a' has the integer 9007199254740993 .*x.json.*source_schema"),
        ([{"a": {"b": [-(2**53) - 1, 0.5]}}], r"'a.b\[\]' has the integer -9007199254740993"),
        ([{"a": 10**400}], "over 38 digits"),
        ([{"id": 1}, {"ID": 2}], "differ only in case"),
        ([{"a": json.loads("[" * 40 + "]" * 40)}], "may nest 32 levels"),
        ([{"a": dict.fromkeys(map(str, range(10_001)))}], "10,000 different keys.*MAP"),
    ],
)
def test_what_fits_no_type_is_refused_by_name(stored, records, message):
    with pytest.raises(DataError, match=message):
        schema_of(stored, *records)


def test_a_misspelt_name_in_source_schema_is_refused_and_a_rare_key_is_not(stored):
    piece = stored('{"label": 1, "text": "a"}')
    with pytest.raises(DataError, match=r"'lable', .*x.json have only 'label'"):
        _check_names(["lable"], JsonReader(), piece)
    _check_names(["label", "label2", "comment"], JsonReader(), piece)


def test_a_line_of_odd_white_space_does_not_end_the_file(stored):
    scan = JsonReader(keeps_bad_lines=True).scan([stored('{"a": 1}\n\x0c\n{"b": 2}\n')])
    assert (scan.schema().names, scan.bad_lines) == (["a", "b"], 1)
