"""The table among its titles, units, totals and notes. In the files here, | stands for a line break."""

import gzip

import pyarrow as pa
import pytest

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.sources import pieces

HEAD, BODY = "year,fare,kg|", "2019,1.5,3|2020,2.5,4|"
TABLE = {"year": [2019, 2020], "fare": [1.5, 2.5], "kg": [3, 4]}
COUNTRIES = "Country,Code,1960,1961|Aruba,ABW,1.5,2|Chad,TCD,,3|"
BY_YEAR = {"Country": ["Aruba", "Chad"], "Code": ["ABW", "TCD"], "1960": [1.5, None], "1961": [2, 3]}
REMARKS = "".join(f"# remark {n}{', and more' * (n % 4)}|" for n in range(57))
FARES = "trip,fare|" + "x,10|" * 200


def lines(text):
    return text.replace("|", "\n")


@pytest.mark.parametrize(
    ("content", "table", "left_out"),
    [
        ("Source,Some figures,,|,,,|Updated,2016-07-22,,|,,,|" + COUNTRIES, BY_YEAR, {"title": 2}),
        (
            '"Source","Some figures",||"Updated","2016-07-22",||' + COUNTRIES.replace("|", ",|"),
            BY_YEAR,
            {"title": 2},
        ),
        ("Source,Some figures,|,,|Updated,2016-07-22,|,,|" + HEAD + BODY, TABLE, {"title": 2}),
        (REMARKS + HEAD + BODY, TABLE, {"title": 57}),
        (REMARKS * 10 + "# a,b,c|#|" + HEAD + BODY, TABLE, {"title": 572}),
        (REMARKS + "a,b|x,y|z,u|", {"a": ["x", "z"], "b": ["y", "u"]}, {"title": 57}),
        (HEAD + BODY + ",,|From database: X,,|Updated: 07/30/2021,,|", TABLE, {"empty": 1, "footer": 2}),
        (COUNTRIES + ",,,|From database: X,,,|Updated: 07/30/2021,,,|", BY_YEAR, {"empty": 1, "footer": 2}),
        (HEAD + BODY + "|Made by the office|All rights reserved|", TABLE, {"footer": 2}),
        (FARES + "Total,2000|", {"trip": ["x"] * 200, "fare": [10] * 200}, {"total": 1}),
        (HEAD + BODY + ",,|Grand total:,4,7|,,|Source: X,,|", TABLE, {"empty": 2, "total": 1, "footer": 1}),
        (HEAD + BODY + "Total,4,|" + ",,|" * 20_000, TABLE, {"empty": 20_000, "total": 1}),
        ("a;b|x;1.000,5|y;2|Summe;1.002,5|", {"a": ["x", "y"], "b": [1000.5, 2]}, {"total": 1}),
        (
            "geo\t2020 \t2021 |AT\t1.5 \t: |BE\t2 \t3 |",
            {"geo": ["AT", "BE"], "2020": [1.5, 2], "2021": [None, 3]},
            {},
        ),
        ("geo,1990,2000,2015|AT,1,2,3|", {"geo": ["AT"], "1990": [1], "2000": [2], "2015": [3]}, {}),
        ("  t    v| 0.5  18| 0.7   0|", {"t": [0.5, 0.7], "v": [18, 0]}, {}),
        ("a,b|1,2|,|3,4|", {"a": [1, 3], "b": [2, 4]}, {"empty": 1}),
        ("v|1||2|", {"v": [1, 2]}, {"empty": 1}),
    ],
    ids=lambda value: str(value)[-30:] if isinstance(value, str) else "",
)
def test_the_table_is_found_and_the_rest_is_counted(read, content, table, left_out):
    assert (read(lines(content)).to_pydict(), read.report.details["left_out"]) == (table, left_out)


@pytest.mark.parametrize(
    "content",
    [
        "film,sales|Up,3|Big,4|Total Recall,9|",
        "sex,n|Male,3|Total,3|Male,4|Total,4|",
        "firm,land|Shell,UK|Total,France|",
        "film,year,score|Up,2009,8|Big,1988,7|Mission: Impossible,,|",
        "name,age,score|Al,3,4|Bo,5,6|,,|Cy,,|",
        "name,age|Bob,unknown|Al,3|Cy,4|Di,unknown|",
        "task,hours|Cook,1|Wash,2||Note: buy milk,3|Rest,4|",
        "#tag,n|#a,1|#b,2|c,3|d,4|",
        "text,label,,,|" + "hi there,ham,,,|" * 9 + "|win,spam,a,b,c|" + "so long,ham,,,|" * 9,
        "geo,2020,2021|AT,1.5 p,<1|BE,2,3|CH,4,5|",
        "# x,y|1,2|3,4|",
        "seen at|2024-01-31 10:00|2024-02-01 11:00|",
        "unit price|1 234|2 345|",
    ],
)
def test_a_row_of_data_is_kept(read, content):
    assert len(read(lines(content))) == len(lines(content).split("\n")) - 2 - content.count(
        "||"
    ) - content.count("|,,|")


@pytest.mark.parametrize(
    ("content", "message", "options", "rows"),
    [
        (
            HEAD + ",$,kg|" + BODY,
            "Line 2 of .*',\\$,kg'.*'headerRows': 2. if it is units",
            {"headerRows": 2},
            2,
        ),
        (HEAD + ",$,kg|" + BODY, "'headerRows': 1. if it is data", {"headerRows": 1}, 3),
        ("Trips||a,b,c,d|,,$,kg|x,y,1,2|z,u,3,4|", "Line 4 of .*'headerRows': 2", {"headerRows": 2}, 2),
        ("Source,X||Updated,2016-07-22||land,n|a,1|b,2|", "'skipRows': 4", {"skipRows": 4}, 2),
        ("name,age|Al,3|Bo,4||" + HEAD + BODY, "skipRows", {"skipRows": 4}, 2),
        ("Trips,Prices,|" + HEAD + BODY, "'skipRows': 1", {"skipRows": 1}, 2),
        ("name,,|Al,x,y|Bo,z,u|", "skipRows", {"skipRows": 0}, 2),
        (HEAD + "-,-,-|" + BODY, "'headerRows': 2", {"headerRows": 2}, 2),
        ("Film,,Votes|name,kind,score|Up,x,1|Big,y,2|", "'skipRows': 1", {"skipRows": 1}, 2),
        ("id,name,n|1,a,2|2,b,3||A 17,,|", "skipFooter", {"skipFooter": 0}, 3),
        ("text,label|good,pos|bad,neg||Note: odd,|", "skipFooter", {"skipFooter": 0}, 3),
        ("text,label|good,pos|bad,neg||cut off in the|", "bad row", {"mode": "PERMISSIVE"}, 3),
        ("name,a,b|x,1,2|y,3,4||Source: X,,|Bob,,|", "skipFooter", {"skipFooter": 0}, 4),
        ("# name,city|Al,Oslo|Bo,Rome|", "skipRows", {"skipRows": 0}, 2),
        ("firm,sales|Shell,3|BP,4|Total,9|", "from 'Total,9' on.*'skipFooter': 1", {"skipFooter": 1}, 2),
        ("firm,sales|Shell,3|Total,3|", "'skipFooter': 0. if they are data", {"skipFooter": 0}, 2),
        (
            "film,year,score|Up,2009,8|Big,1988,7|,,|Mission: Impossible,,|",
            "skipFooter",
            {"skipFooter": 0},
            3,
        ),
        (HEAD + BODY + "Total,4,7|Source: X,,|", "'skipFooter': 2", {"skipFooter": 2}, 2),
        (HEAD + BODY + "Source: X|", "Line 4 .*bad row.*skipFooter", {"skipFooter": 1}, 2),
        (HEAD + BODY + "|2021,3.5|", "Line 5 .*bad row", {"mode": "PERMISSIVE"}, 3),
        ("x y|1.5 2|2.5 3|", r"separated by '\\\\s\+' or by ','", {"sep": r"\s+"}, 2),
        ("Al,1999,2000|Bo,2001,2002|", "no header", {"header": False}, 2),
        ("Al,NA|Bo,2|Cy,3|", "no header", {"header": False}, 3),
    ],
)
def test_what_may_be_data_is_left_to_an_option(read, content, message, options, rows):
    with pytest.raises((ConfigurationError, DataError), match=message):
        read(lines(content))
    assert len(read(lines(content), options=options)) == rows


def test_columns_between_spaces_ask_for_names(read):
    content = lines(" 0.5  18.0  2| 0.7   0.0  7|")
    with pytest.raises(ConfigurationError, match=r"no header.*source_schema"):
        read(content)
    table = read(content, declared={"a": pa.float64(), "b": pa.float64(), "c": pa.int32()})
    assert table.to_pydict() == {"a": [0.5, 0.7], "b": [18, 0], "c": [2, 7]}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_notes_name_the_lines_of_a_file_that_many_tasks_read(read, monkeypatch, pack, caplog):
    monkeypatch.setattr(pieces, "_LARGEST_TASK_BYTES", 40_000)
    content = lines("Fares|of 2024||id,fare|" + "1,10|" * 30_000 + ",|Total,300000||Source: X,|")
    assert read(pack(content.encode()))["id"].to_pylist() == [1] * 30_000
    assert [note.partition(" of /")[0] for note in read.report.details["notes"]] == [
        "Left out (title): 2 rows in lines 1 to 2",
        "Left out (empty): line 30,005",
        "Left out (total): line 30,006",
        "Left out (footer): line 30,008",
    ]
    assert "Rows left out: 2 title, 1 empty, 1 total, 1 footer." in caplog.text
    assert "0.csv, starting 'Total,300000'" in caplog.text


@pytest.mark.parametrize("before", [0, 3, 300, 50_000])
def test_the_first_cell_that_keeps_numbers_as_text_is_named(read, before):
    numbers = "".join(f"{n},{n}.5,word {n}\n" for n in range(before))
    read("id,v,w\n" + numbers + "1,ca. 5,x\n" + "2,7,y\n3,8,y\n4,9,y\n5,<3,z\n")
    (note,) = read.report.details["notes"]
    assert "'v' looks like numbers, and is text because of 'ca. 5' in " in note
