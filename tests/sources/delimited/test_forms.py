"""Each form of a file gives the values of the clean one, or an error that names the advice."""

import bz2
import gzip
import math
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources.delimited import parser
from airflow_torch.sources.delimited.options import find_spark_csv_option
from airflow_torch.sources.listing import Source
from airflow_torch.spark.sources.spark_readers import needs_spark_reader
from tests.support.csv_forms import zipped

ROWS = [
    {"id": 1, "zip": "00123", "country": "NA", "note": 'Zoë, "Z"', "price": 1234.5, "day": date(2024, 1, 31)},
    {"id": 2, "zip": "90210", "country": "DE", "note": "two\nlines", "price": None, "day": date(2024, 2, 1)},
    {"id": 3, "zip": "10001", "country": "US", "note": None, "price": -0.25, "day": None},
]
TYPES = pa.Table.from_pylist(ROWS).schema


def text(sep=",", prices=("1234.5", "", "-0.25"), days=("2024-01-31", "2024-02-01", ""), end="\n"):
    notes = ('"Zoë, ""Z"""', '"two\nlines"', "")
    rows = [
        (str(row["id"]), row["zip"], row["country"], *cells)
        for row, *cells in zip(ROWS, notes, prices, days, strict=True)
    ]
    return "".join(sep.join(cells) + end for cells in (ROWS[0], *rows))


CLEAN = text()
FORMS = {
    "clean": CLEAN,
    "semicolon": text(";"),
    "tab": text("\t"),
    "pipe": text("|"),
    "decimal comma": text(";", ("1234,5", "", "-0,25")),
    "quoted decimal comma": text(",", ('"1234,5"', "", '"-0,25"')),
    "thousands comma": text(",", ('"1,234.5"', "", "-.25")),
    "thousands point": text(";", ("1.234,50", "", "-0,25")),
    "thousands space": text(";", ("1\u202f234,5", "", "-0,25")),
    "thousands apostrophe": text(";", ("1'234.5", "", "-2.5e-1")),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "typographic minus": text(";", ("1234,5", "", "\u22120,25")),
    "CRLF": text(end="\r\n"),
    "CR": text(end="\r"),
    "no last line break": CLEAN.rstrip(),
    "backslash escapes": CLEAN.replace('""Z""', '\\"Z\\"'),
    "spaces after the separator": text(", "),
    "spaces around the separator": text(" | "),
    "separators at the ends": text(end=",\n"),
    "title": "Sales\n" + CLEAN,
    "titles with commas": "Sales, 2024\nMade by: Ada, Bo\n\n" + text(";"),
    "padded titles": "Sales,,,,,\n,,,,,\n" + CLEAN,
    "comments above": "# one\n# two\n" + CLEAN,
    "blank rows": "\n\n" + text(end="\n \n,,,,,\n"),
    "sep line": "sep=|\r\n" + text("|"),
    **{
        f"missing as {word}": text(",", ("1234.5", word, "-0.25"), ("2024-01-31", "2024-02-01", word))
        for word in ("NA", "N/A", "#N/A", "NULL", "null", "None", "NaN", "\\N", "-", "?", "..", ":", "***")
    },
    **{
        f"dates like {first}": text(";", days=(first, second, ""))
        for first, second in (
            ("31/01/2024", "01/02/2024"),
            ("1/31/2024", "2/1/2024"),
            ("31.01.2024", "1.2.2024"),
            ("31-01-2024", "01-02-2024"),
            ("2024/01/31", "2024/2/1"),
            ("31-JAN-2024", "01-Feb-2024"),
            ("31 January 2024", "1 Feb 2024"),
            ("Jan 31, 2024", "February 1, 2024"),
        )
    },
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zip": zipped(text(";").encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_values(read, form):
    assert read(FORMS[form]).to_pylist() == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_another_encoding_is_read_only_when_it_is_named(read, encoding):
    with pytest.raises(DataError, match=r"Line \d of .*0\.csv .*'encoding': 'cp1252'.*'utf-16'"):
        read(CLEAN.encode(encoding))
    assert read(CLEAN.encode(encoding), options={"encoding": encoding}).to_pylist() == ROWS


def test_the_files_of_a_source_may_differ_in_dialect_column_order_and_header_case(read):
    other = "DAY;Price;note;COUNTRY;Zip;ID\n13.02.2024;2;x;NA;7;4\n"
    last = {"id": 4, "zip": "7", "country": "NA", "note": "x", "price": 2.0, "day": date(2024, 2, 13)}
    assert read(*FORMS.values(), other).to_pylist() == [*ROWS * len(FORMS), last]


@pytest.mark.parametrize("content", [CLEAN.partition("\n")[2], FORMS["title"], FORMS["thousands point"]])
def test_source_schema_reads_a_file_with_or_without_a_header(read, content):
    table = read(content, declared=dict(zip(TYPES.names, TYPES.types, strict=True)))
    assert (table.schema, table.to_pylist()) == (TYPES, ROWS)


@pytest.mark.parametrize(
    ("usual", "late", "first", "last"),
    [
        ("7", "00123", "7", "00123"),
        ("7", "1.5", 7.0, 1.5),
        ("7", str(2**63 - 1), 7, 2**63 - 1),
        ("7", str(2**63), Decimal(7), Decimal(2**63)),
        ("7", "+4712345678", "7", "+4712345678"),
        ("0.5", str(2**53 + 1), "0.5", str(2**53 + 1)),
        ("0.5", "-Infinity", 0.5, -math.inf),
        ("NA", "DE", "NA", "DE"),
        ("NA", "TRUE", None, True),
        ('"1,234"', '"1,234.5"', 1234.0, 1234.5),
        ("01/02/2024", "13/01/2024", date(2024, 2, 1), date(2024, 1, 13)),
        ("01/02/2024", "01/13/2024", date(2024, 1, 2), date(2024, 1, 13)),
        ("2024-02-29", "2023-02-29", "2024-02-29", "2023-02-29"),
        ("2024-02-29", "2024-03-01 12:30 AM", datetime(2024, 2, 29), datetime(2024, 3, 1, 0, 30)),
        ("x", '"two\nlines"', "x", "two\nlines"),
        ("x", "café", "x", "café"),
    ],
)
def test_a_value_far_beyond_the_sample_counts(read, usual, late, first, last):
    content = "id,v\n" + f"123456789,{usual}\n" * 8000 + f"2,{late}\n"
    values = read(content)["v"].to_pylist()
    assert repr((len(values), values[0], values[-1])) == repr((8001, first, last))


@pytest.mark.parametrize(
    ("content", "options", "values"),
    [
        ("v\n1,5\n2,25\n", {}, [1.5, 2.25]),
        ("v\nred\nNA\nNULL\n", {}, ["red", "NA", None]),
        ("v,w\n1.234,x\n", {}, [1.234]),
        ("v;w\n1.234;0,5\n", {}, [1234]),
        ("v,2019,2020\nA,1.5,2.5\n", {}, ["A"]),
        ("id,v\n1,a|b|c\n2,d|e|f\n", {}, ["a|b|c", "d|e|f"]),
        ("id,v\n1, x\n2,y \n", {}, [" x", "y "]),
        ("Report, final\n\nid,v\n1,2\n", {}, [2]),
        ("v,w\n2024-01-01T01:00:00.25+01:00,x\n", {}, [datetime(2024, 1, 1, 0, 0, 0, 250000, UTC)]),
        ("v,w\n2024-07-01 02:00,x\n", {"timeZone": "Europe/Oslo"}, [datetime(2024, 7, 1, tzinfo=UTC)]),
        ("v,w\n01/02/2024,x\n", {"dateFormat": "MM/dd/yyyy"}, [date(2024, 1, 2)]),
        ("v,w\n20240102,x\n", {"dateFormat": "yyyyMMdd"}, [date(2024, 1, 2)]),
        ("v,w\n2/1/24 3h04,x\n", {"timestampFormat": "d/M/yy H'h'mm"}, [datetime(2024, 1, 2, 3, 4)]),
        ('v,w\n"1,234",x\n', {"decimal": ","}, [1.234]),
        ('v,w\n"1,234",x\n', {"decimal": "."}, [1234]),
        ("v,w\nNA,1\nNULL,2\n", {"nullValue": "NA"}, [None, "NULL"]),
        ("v,w\n1,x\n", {"inferSchema": False}, ["1"]),
        ("v::w\na,b::'c::d'\n#no\n", {"sep": "::", "quote": "'", "comment": "#"}, ["a,b"]),
        ('v\tw\n"a" b\t1\n', {"quote": ""}, ['"a" b']),
        ("t\nv,w\nx,y\nz,u\n", {"skipRows": 1}, ["x", "z"]),
        ("v,w\n1\n2,3,4\n", {"mode": "PERMISSIVE"}, [1, 2]),
        ("v,w\n1\n2,3\n", {"mode": "DROPMALFORMED"}, [2]),
        ("v,w\nþýðá,1\n".encode("cp1252"), {"encoding": "cp1252"}, ["þýðá"]),
        ("v,w\nx\0,1\n", {"mode": "PERMISSIVE"}, ["x\0"]),
        ("v,w\nМосква,1\n".encode("cp1251"), {"encoding": "windows-1251"}, ["Москва"]),  # noqa: RUF001
    ],
)
def test_what_is_detected_and_what_options_decide(read, content, options, values):
    assert read(content, options=options)["v"].to_pylist() == values


@pytest.mark.parametrize(
    ("content", "kind", "message"),
    [
        ("v,w\n01/02/2024,x\n", ConfigurationError, "'v' of .*'01/02/2024'.*dateFormat"),
        ('v,w\n"1,234",x\n', ConfigurationError, "'v' of .*'1,234'.*'decimal'"),
        ("v;w\n1.234;x\n", ConfigurationError, "'v' of .*'1.234'.*'decimal'"),
        ("a,b;c\nx,y;z\n", ConfigurationError, "separated by ',' or by ';'"),
        ("1,x\n2,y\n", ConfigurationError, "no header.*source_schema"),
        ("name\nSmith,Jo\nDoe,Al\n", ConfigurationError, "skipRows"),
        ("a,b\n1,2\n3,4,5\n", DataError, "Line 3 of .*3 cells, not 2.*'3,4,5'.*max_bad_rows"),
        ("a,b\n1,2,3\n4,5,6\n", DataError, "Line 2 of .*'1,2,3'"),
        ('a,b\n1,"x\ny"\n2,"cut', DataError, "Line 4 of .*a quote.*'2,\"cut'"),
        ("a,b\n1,2\na,b\n3,4\n", DataError, "Line 3 of .*repeats the header"),
        ("a,b\nΩ,1\n".encode() + b"x,1\n" * 20_000 + b"\xe9,2\n", DataError, "Line 20,003 .*not utf-8"),
        ("a,b\n".encode("utf-16-le"), DataError, "Line 1 of .*holds a NUL.*'utf-16-le'"),
        ("a,b\n" + "x,1\n" * 20_000 + "x,2\0\n", DataError, "Line 20,002 of .*holds a NUL"),
        (",".join(f"c{n}" for n in range(20_001)), DataError, "more than 20,000 columns"),
    ],
    ids=range(14),
)
def test_doubt_and_damage_stop_with_the_file_and_the_advice(read, content, kind, message):
    with pytest.raises(kind, match=message) as raised:
        read(content)
    assert "0.csv" in str(raised.value)


def test_files_with_other_columns_are_refused(read):
    with pytest.raises(DataError, match=r"0.csv has \['a', 'b'\] and .*1.csv has \['a', 'c'\]"):
        read("a,b\n1,2\n", "a,c\n1,2\n")


def test_a_header_that_differs_from_source_schema_is_not_read_as_data(read):
    declared = {"a": pa.int32(), "b": pa.string()}
    with pytest.raises(DataError, match="enforceSchema"):
        read("x,y\n1,2\n", declared=declared)
    assert read("x,y\n1,2\n", declared=declared, options={"enforceSchema": True})["b"].to_pylist() == ["2"]


def test_allowed_bad_rows_are_kept_with_their_lines_and_one_more_fails(read):
    content = 'a,b\n1,0.50\n300,1\n2,"stray\n3,0.125\n4,1,1\n5,2\n'
    declared = {"a": pa.int8(), "b": pa.decimal128(5, 2)}
    table = read(content, declared=declared, max_bad_rows=4)
    assert table.to_pylist() == [{"a": 1, "b": Decimal("0.5")}, {"a": 5, "b": 2}]
    kept = {row["line"]: row["content"] for row in read.report.bad_rows}
    assert kept == {3: "300,1", 4: '2,"stray', 5: "3,0.125", 6: "4,1,1"}
    with pytest.raises(DataError, match=r"Line 6 .* one more than the 3 allowed"):
        read(content, declared=declared, max_bad_rows=3)


def test_a_row_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(parser, "LONGEST_ROW", 1000)
    with pytest.raises(DataError, match="a longer one: '2,\"never closed"):
        read('a,b\n1,x\n2,"never closed\n' + "3,y\n" * 10_000)


def test_a_misspelt_option_is_refused_and_a_rare_one_is_left_to_spark():
    with pytest.raises(ConfigurationError, match="Did you mean 'delimiter'"):
        find_spark_csv_option({"delimeter": ";"})
    assert (find_spark_csv_option({"sep": ";"}), find_spark_csv_option({"nanvalue": "x"})) == (
        None,
        "nanValue",
    )


STRAY_QUOTES = 'id\tv\tlabel\n1\t"Hi\t0\n2\tfine\t1\n3\t6"\t1\n4\tok\t0\n'


@pytest.mark.parametrize(
    ("content", "message", "options", "rows"),
    [
        (STRAY_QUOTES, "join 3 lines.*'quote': ''", {"quote": ""}, 4),
        (STRAY_QUOTES, "'multiLine': True", {"multiLine": True}, 2),
        ("name,age\n\nBob,unknown\nAl,3\nCy,4\n", "skipRows", {"skipRows": 0}, 3),
        ("#id,temp\nx,degC\n1,2\n3,4\n", "skipRows", {"skipRows": 0}, 3),
        ("id,1,2\nunknown,x,y\na,1,2\nb,3,4\n", "no header", {"skipRows": 1}, 2),
        ("doc\tlabels\tscore\na\t1,5\t1.234\nb\t2,17\t2.500\n", "'score'.*'decimal'", {"decimal": "."}, 2),
        ("good movie,pos\nbad film,neg\nmeh,neg\nfine,pos\n", "no header", {"header": True}, 3),
    ],
)
def test_a_guess_that_would_lose_rows_or_values_is_left_to_an_option(read, content, message, options, rows):
    with pytest.raises((ConfigurationError, DataError), match=message):
        read(content)
    assert len(read(content, options=options)) == rows


def test_a_repeated_header_in_a_table_of_text_is_a_bad_row(read):
    assert len(read("a,b\nx,y\na,b\nz,u\n", max_bad_rows=1)) == 2


def test_a_header_is_told_from_data_whatever_its_marks(read):
    with pytest.raises(DataError, match="enforceSchema"):
        read("user id,zip code\nu1,AB1\n", declared={"user_id": pa.string(), "zip_code": pa.string()})
    with pytest.raises(DataError, match="enforceSchema"):
        read("id,2019\nx,1\n", declared={"id": pa.string(), "sales": pa.int32()})
    assert read("39, a\n50, b\n", declared={"a": pa.int32(), "w": pa.string()})["w"].to_pylist() == ["a", "b"]


def test_two_columns_lose_their_padding(read):
    assert read("id,t\n1, hello\n2, x\n")["t"].to_pylist() == ["hello", "x"]


def test_a_date_format_keeps_its_time_and_mm_is_no_month(read):
    table = read("d,v\n01/02/2024 10:00,1\n", options={"dateFormat": "dd/MM/yyyy HH:mm"})
    assert table["d"].to_pylist() == [datetime(2024, 2, 1, 10)]
    with pytest.raises(ConfigurationError, match="mm is minutes"):
        read("d,v\n01/02/2024,1\n", options={"dateFormat": "dd/mm/yyyy"})


@pytest.mark.parametrize(
    ("kind", "sep", "good", "bad", "values"),
    [
        (pa.float32(), ",", ["1.5", "-inf", ""], "1e60", [1.5, -math.inf, None]),
        (pa.int32(), ",", ["1.0", "-20.00", "100"], "1.000", [1, -20, 100]),
        (pa.int32(), ";", ["1.0", "2,00", "1.000"], "1,5", [1, 2, 1000]),
        (pa.bool_(), ",", ["1", "0", "TRUE", ""], "2", [True, False, True, None]),
    ],
)
def test_what_a_declared_type_holds(read, kind, sep, good, bad, values):
    content = "".join(f"{cell}{sep}w{at or ''}\n" for at, cell in enumerate(["v", *good, bad]))
    assert read(content, declared={"v": kind, "w": pa.string()}, max_bad_rows=1)["v"].to_pylist() == values


def test_sparks_own_reader_guesses_types_only_when_asked():
    options = {"pathglobfilter": "*.csv"}
    with pytest.raises(ConfigurationError, match=r"pathGlobFilter.*00123.*source_schema.*inferSchema"):
        needs_spark_reader("csv", [], Source(options=options))
    for source in (
        Source(options=options, schema="a INT"),
        Source(options=options | {"inferschema": "true"}),
    ):
        assert needs_spark_reader("csv", [], source)


def test_a_source_schema_that_repeats_a_name_is_refused(read):
    with pytest.raises(ConfigurationError, match="repeats a name"):
        read("1,2\n3,4\n", declared=[("a", pa.int32()), ("A", pa.int32())])
