"""Random tables, written in random dialects, and the checks that the tests and the fuzzer share."""

import bz2
import gzip
import io
import re
import zipfile
from contextlib import ExitStack
from datetime import date, datetime, timedelta
from unittest.mock import patch

import pyarrow as pa

from airflow_torch.errors import AirflowTorchError
from airflow_torch.sources import pieces
from airflow_torch.sources.delimited import dialect, parser
from airflow_torch.sources.delimited.reader import open_csv_reader
from airflow_torch.sources.file_reader import ReadReport, ReadRequest
from airflow_torch.storage.location import Location

WORDS = ("Ada", "Zoë", "café au lait", "NA", "a,b", "x;y", "p|q", "t\tu", 'say "hi"', "two\nlines", "c\r\nd")
WORDS += ("back\\", "00123", "€ 5", "one, two", "#tag", "it's", '"')
FOOTERS = ("Source: the archive", "Last updated: 07/30/2021", "Note: figures are rounded, in part")
# With the dateFormat that those need which can be read in two ways.
DAYS = {"%d/%m/%Y": "dd/MM/yyyy", "%m/%d/%Y": "MM/dd/yyyy"}
DAYS |= dict.fromkeys(("%Y-%m-%d", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y/%m/%d"))
TITLES = ("Sales report", "Exported 2024-01-31", "# made by hand", "Report for Q1, final")


def read_csv(paths, options=None, *, declared=None, max_bad_rows=0):
    """Both passes, without Spark: the table, and the report."""
    given = {name.lower(): str(value) for name, value in (options or {}).items()}
    files = [pieces.Piece(Location.parse(path), path.stat().st_size, {}) for path in paths]
    request = ReadRequest(files, given, ReadReport(), declared and pa.schema(declared), max_bad_rows)
    reader = open_csv_reader(request)
    parts = (
        part
        for one in files
        for piece in one.cut(reader.piece_counts[one.file])
        for part in reader.read(piece)
    )
    batches = [pa.record_batch(part, schema=reader.schema) for part in parts]
    return pa.Table.from_batches(batches, reader.schema), request.report


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inner.csv", content)
    return buffer.getvalue()


def random_table(rng):
    makers = {
        "count": lambda: rng.randint(-(10 ** rng.randint(1, 12)), 10 ** rng.randint(1, 12)),
        "price": lambda: rng.randint(-(10**8), 10**8) / 100 + 0.0,
        "note": lambda: rng.choice(WORDS),
        "zip": lambda: f"{rng.randint(0, 9999):05}",
        "day": lambda: date(1990, 1, 1) + timedelta(rng.randint(0, 20_000)),
        "seen at": lambda: datetime(2020, 1, 1) + timedelta(seconds=rng.randint(0, 10**8)),
        "paid": lambda: rng.random() < 0.5,
    }
    names = rng.sample(list(makers), rng.randint(2, len(makers)))
    rows = [{name: makers[name]() for name in names} for _ in range(rng.choice((2, 3, 10, 40, 150)))]
    for row in rows[1:]:
        if rng.random() < 0.2:
            row[rng.choice(names)] = None
    return rows


def random_text(rng, rows):
    """The rows as some program might write them, and each option that the text leaves open."""
    sep, end = rng.choice(",;\t|"), rng.choice(("\n", "\r\n", "\r"))
    mark, groups = rng.choice(((".", ""), (".", ""), (".", ","), (",", ""), (",", "."), (",", "\xa0")))
    # 1.234 alone is a fraction there, as the guide says.
    groups = "" if groups == "." and sep != ";" and "price" not in rows[0] else groups
    day, pattern = rng.choice(list(DAYS.items()))
    clock = rng.choice((" %H:%M:%S", "T%H:%M:%S", " %I:%M:%S %p"))
    missing, quotes_all = rng.choice(("", "", "NA", "NULL", "\\N", "NaN", "..", ":")), rng.random() < 0.2
    joint, minus = sep + " " * (rng.random() < 0.2), rng.choice("---\u2212")

    def cell(name, value):
        if value is None:
            return "" if name in ("note", "zip") else missing
        if isinstance(value, date):
            value = value.strftime(day + clock * isinstance(value, datetime))
        elif not isinstance(value, str | bool):
            marks = {ord(","): groups, ord("."): mark, ord("-"): minus}
            value = format(value, ",.2f" if name == "price" else ",").translate(marks)
        text = str(value)
        return '"' + text.replace('"', '""') + '"' if quotes_all or set(text) & {sep, *'"\r\n'} else text

    def stated(*names):
        return [row[name] for row in rows for name in names if row.get(name) is not None]

    names = list(rows[0])
    lines = [joint.join(cell("", name) for name in names)]
    lines += [joint.join(cell(*item) for item in row.items()) for row in rows]
    blank = rng.choice(("", sep * (len(names) - 1)))
    for _ in range(rng.choice((0, 0, 1, 3))):
        lines.insert(rng.randint(2, len(lines)), blank)
    if "price" in names[1:] and len(stated("price")) > 1 and rng.random() < 0.3:
        sums = [cell(name, sum(stated(name))) if name == "price" else "" for name in names[1:]]
        lines.append(joint.join(["Total", *sums]))
    notes = [cell("", note) + blank for note in rng.sample(FOOTERS, rng.choice((0, 0, 1, 2)))]
    lines += notes and [blank, *notes]
    titles = [cell("", title) + blank for title in rng.sample(TITLES, rng.choice((0, 0, 1, 2)))]
    above = [f"sep={sep}"] * (rng.random() < 0.1) + titles + [blank] * (rng.random() < 0.5)

    doubts = {}
    if pattern and all(value.day <= 12 for value in stated("day", "seen at")):
        doubts["dateFormat"] = pattern
    # Prices show the decimal mark. But except between semicolons, they do not make 1.234 a thousand.
    is_unshown = not stated("price") or (groups == "." and sep != ";")
    if groups in (",", ".") and is_unshown and all(abs(count) < 10**6 for count in stated("count")):
        doubts["decimal"] = mark
    return end.join(above + lines) + end * rng.randint(0, 2), doubts


def random_bytes(rng, text):
    """And the options that name their encoding."""
    encoding = rng.choice(("utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"))
    encoding = "utf-8" if encoding == "cp1252" and "\u2212" in text else encoding
    content = rng.choice((*[bytes] * 6, gzip.compress, bz2.compress, zipped))(text.encode(encoding))
    return content, {} if encoding.startswith("utf-8") else {"encoding": encoding}


def outcome(path, rng=None, **arguments):
    """With `rng`, pieces, blocks and the sample are so small that a short file has several."""
    with ExitStack() as stack:
        for module, name, value in _small_sizes(rng) if rng else ():
            stack.enter_context(patch.object(module, name, value))
        try:
            table, report = read_csv([path], **arguments)
        except AirflowTorchError as error:
            if str(path) not in str(error):
                raise
            return error
    return table.to_pylist(), report.bad_rows, report.details["left_out"].get("empty")


def _small_sizes(rng):
    yield parser, "CHUNK_BYTES", rng.randint(30, 900)
    yield from ((parser, name, 1) for name in ("_COLUMN_BYTES", "_FOOTER_CHARACTERS", "_ARROW_CHARACTERS"))
    yield pieces, "_LARGEST_TASK_BYTES", rng.randint(60, 2000)
    yield dialect, "_SAMPLES", {512: 30, 1 << 20: 0}


def check_written_table(rng, path):
    """A well-formed file gives its values. An error must name an option that the text does leave open."""
    rows = random_table(rng)
    text, doubts = random_text(rng, rows)
    content, options = random_bytes(rng, text)
    path.write_bytes(content)
    sizes, result = rng if rng.random() < 0.3 else None, "right"
    while isinstance(found := outcome(path, sizes, options=options), AirflowTorchError):
        option = next(iter(re.findall(r"options=\{'(\w+)'", str(found))), None)
        assert option in doubts, (found, text[:300], text[-300:])
        options[option], result = doubts.pop(option), f"right with {option}"
    assert found[:2] == (rows, []), (text[:300], text[-300:], found[0][:2], rows[:2])
    return result


def damaged(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        at = rng.randint(0, len(content))
        added = rng.choice((b"", b'"', b",", b";", b"\n", b"\r", b"\0", b" ", b"\\", rng.randbytes(2)))
        content[at : at + rng.choice((0, 0, 1, 20))] = added
    return bytes(content)


def check_damaged_file(rng, path):
    """Damage gives rows or this package's error, and never another exception."""
    content, options = random_bytes(rng, random_text(rng, random_table(rng))[0])
    path.write_bytes(damaged(rng, content))
    found = outcome(path, options=options, max_bad_rows=rng.choice((0, 5)))
    return "refused" if isinstance(found, Exception) else "read"


def check_cuts_change_nothing(rng, path):
    """Whole and by the strict parser alone, or in pieces and with Arrow's: the rows and bad rows agree."""
    cells = ("1", "22", "x", "é", "", " ", '"q,r"', '"a\nb"', '"1,2\n3,4\n5,6"', '"d""e"')
    body = "".join(f"{rng.choice(cells)},{rng.choice(cells)}\n" for _ in range(rng.randint(1, 120))).encode()
    path.write_bytes(b"a,b\n" + b"0,y\n" * 130 + (damaged(rng, body) if rng.random() < 0.5 else body))
    arguments = {
        "options": {"sep": ",", "encoding": "latin-1", "skipFooter": rng.randint(0, 2)},
        "max_bad_rows": 1000,
    }
    with patch.object(parser, "_is_regular", return_value=False):
        whole = outcome(path, **arguments)
    assert outcome(path, rng, **arguments) == whole, path.read_bytes()[524:]
    return "same"


CHECKS = (check_written_table, check_damaged_file, check_cuts_change_nothing)
