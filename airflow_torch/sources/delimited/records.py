"""Cuts text into records and cells, strictly: a quote that does not close its cell is a fault."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from airflow_torch.datasets.limits import MAX_COLUMNS
from airflow_torch.errors import DataError
from airflow_torch.sources.text import count_lines

LONGEST_ROW = 32 << 20  # in characters

LINE = re.compile(r"([^\r\n]*+)(?:\r\n|\r|\n|\Z)")
BLANKS = " \t\x1a"  # the last is the end-of-file mark of DOS
SPACES = r"\s+"  # as a separator: any run of spaces and tabs

_SPACED_CELL = re.compile(r'"([^"]*)"(?![^ \t])|([^ \t]+)')


class Record(NamedTuple):
    start: int
    end: int  # after its line break
    cells: list[str]  # empty where its quotes are faulty


SkippedRecords = list[tuple[str, Record]]  # rows that are not data, each with the reason


class LeftOutRows(NamedTuple):
    """Rows of one file that are not data, for one reason."""

    reason: str
    rows: int
    first: int  # line
    last: int
    content: str  # of the first

    def describe(self, file: str) -> str:
        reason, rows, first, last, content = self
        which = f"line {first:,}" if rows == 1 else f"{rows:,} rows in lines {first:,} to {last:,}"
        return f"Left out ({reason}): {which} of {file}, starting {content}."


@dataclass(frozen=True)
class Syntax:
    sep: str
    quote: str = '"'
    escape: str = ""  # besides the doubled quote
    comment: str = ""
    multiline: bool = True
    trim_left: bool = False
    trim_right: bool = False

    def records(
        self, text: str, *, is_whole: bool, at: int = 0, skipped: SkippedRecords | None = None
    ) -> Iterator[Record]:
        """Blank rows and comments go to `skipped`. If more text may close a quote, the last has no length."""
        skipped = [] if skipped is None else skipped
        while at < len(text) and (line := LINE.match(text, at)):
            start, at, content = at, line.end(), line[1]
            if (is_blank := not content.strip(BLANKS)) or (self.comment and content.startswith(self.comment)):
                reason = "comment" if not is_blank else "empty" if self.sep in content else "blank"
                skipped.append((reason, Record(start, at, [])))
                continue
            if self.sep == SPACES:
                cells = [quoted or plain for quoted, plain in _SPACED_CELL.findall(content)]
            elif self.quote and self.quote in content:
                cells, end = self._quoted_cells(text, start)
                if not cells and not is_whole and self._patterns[1].match(text, end):
                    yield Record(start, start, [])
                    return
                # After a fault, only its first line is lost: a stray quote must not swallow good rows.
                at = end if cells else at
            else:
                cells = content.split(self.sep, MAX_COLUMNS)
                cells = list(map(self._trim, cells)) if self.trim_left or self.trim_right else cells
            if len(cells) < 2 or any(cell.strip(" \t") for cell in cells):
                yield Record(start, at, cells)
            else:
                skipped.append(("empty", Record(start, at, cells)))

    @cached_property
    def padding(self) -> str:
        return "".join(blank for blank in " \t" if blank not in self.sep)

    def _trim(self, cell: str) -> str:
        cell = cell.lstrip(self.padding) if self.trim_left else cell
        return cell.rstrip(self.padding) if self.trim_right else cell

    def _quoted_cells(self, text: str, at: int) -> tuple[list[str], int]:
        """The cells and their end, or no cells and the start of the faulty one."""
        cells: list[str] = []
        while cell := self._patterns[0].match(text, at):
            quoted, plain, sep = cell.groups()
            if len(cells) <= MAX_COLUMNS:
                cells.append(self._trim(plain) if quoted is None else self._unescape(quoted))
            at = cell.end()
            if sep is None:
                return cells, at
        return [], at

    def _unescape(self, quoted: str) -> str:
        if not self.escape:
            return quoted.replace(self.quote * 2, self.quote)
        quote, escape = re.escape(self.quote), re.escape(self.escape)
        return re.sub(f"{escape}([{quote}{escape}])|{quote}({quote})", r"\1\2", quoted)

    @cached_property
    def _patterns(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """Those of a cell, and of a quote that is open at the end of the text."""
        quote, escape = re.escape(self.quote), re.escape(self.escape)
        breaks = "" if self.multiline else r"\r\n"
        padding = f"[{self.padding}]*+" if self.padding else ""
        escaped = f"|{escape}[{quote}{escape}]?+" if escape else ""
        inside = _repeat(f"[^{quote}{escape}{breaks}]++|{quote}{quote}{escaped}")
        opening, sep = (padding if self.trim_left else "") + quote, re.escape(self.sep)
        plain = rf"[^{sep}\r\n]*+" if len(self.sep) == 1 else _repeat(rf"(?!{sep})[^\r\n]")
        quoted = f"{opening}({inside}){quote}{padding}"
        cell = rf"(?:{quoted}|(?!{opening})({plain}))(?:({sep})|\r\n|\r|\n|\Z)"
        return re.compile(cell), re.compile(rf"{opening}{inside}\Z")


def _repeat(pattern: str) -> str:
    """Without the atomic group, Python before 3.11.5 keeps what the last, failed round had matched."""
    return f"(?>{pattern})*+"


def whole_lines(text: str) -> int:
    """The length up to the last line break. A final CR may be half of one."""
    return max(text.rfind("\n"), text.rfind("\r", 0, len(text) - 1)) + 1


def summarize_left_out(rows: SkippedRecords, text: str, lines_before: int = 0) -> list[LeftOutRows]:
    """One entry for each reason."""
    found = []
    for reason in dict.fromkeys(reason for reason, _ in rows):
        alike = [row for why, row in rows if why == reason]
        first, last = (lines_before + count_lines(text[: row.start]) + 1 for row in (alike[0], alike[-1]))
        example = excerpt(text[alike[0].start : alike[0].end])
        found.append(LeftOutRows(reason, len(alike), first, last, example))
    return found


def row_too_long_error(file: str, row: str) -> DataError:
    return DataError(
        f"A row may have {LONGEST_ROW:,} characters, and {file} has a longer one: {excerpt(row[:400])} "
        "Look for a quote that is never closed, or store such values as Parquet."
    )


def excerpt(text: str) -> str:
    text = text.rstrip("\r\n")
    return repr(text[:300]) + "..." * (len(text) > 300)
