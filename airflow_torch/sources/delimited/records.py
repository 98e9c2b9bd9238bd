"""Cuts text into records and cells, strictly: a quote that does not close its cell is a fault."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from airflow_torch.datasets.limits import MAX_COLUMNS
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


class LeftOut(NamedTuple):
    """Rows of one file that are no data, for one reason."""

    reason: str
    rows: int
    first_line: int
    last_line: int
    content: str  # of the first

    def after(self, lines: int) -> "LeftOut":
        return self._replace(first_line=lines + self.first_line, last_line=lines + self.last_line)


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
        self, text: str, *, is_whole: bool, skipped: list[tuple[str, Record]] | None = None
    ) -> Iterator[Record]:
        """Without blank rows and comments, which go to `skipped` with their reason.

        If more text may close a quote, the last record has no length.
        """
        at, skipped = 0, [] if skipped is None else skipped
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
                if not cells and not is_whole and self._unclosed.match(text, end):
                    yield Record(start, start, [])
                    return
                # After a fault, only its first line is lost: a stray quote must not swallow good rows.
                at = end if cells else at
            else:
                cells = content.split(self.sep, MAX_COLUMNS)
                cells = list(map(self._trimmed, cells)) if self.trim_left or self.trim_right else cells
            if len(cells) < 2 or any(cell.strip(" \t") for cell in cells):
                yield Record(start, at, cells)
            else:
                skipped.append(("empty", Record(start, at, cells)))

    @property
    def padding(self) -> str:
        return "".join(blank for blank in " \t" if blank not in self.sep)

    def _trimmed(self, cell: str) -> str:
        cell = cell.lstrip(self.padding) if self.trim_left else cell
        return cell.rstrip(self.padding) if self.trim_right else cell

    def _quoted_cells(self, text: str, at: int) -> tuple[list[str], int]:
        """The cells and their end, or no cells and the start of the faulty one."""
        cells: list[str] = []
        while cell := self._cell.match(text, at):
            quoted, plain, sep = cell.groups()
            if len(cells) <= MAX_COLUMNS:
                cells.append(self._trimmed(plain) if quoted is None else self._unescaped(quoted))
            at = cell.end()
            if sep is None:
                return cells, at
        return [], at

    def _unescaped(self, quoted: str) -> str:
        if not self.escape:
            return quoted.replace(self.quote * 2, self.quote)
        quote, escape = re.escape(self.quote), re.escape(self.escape)
        return re.sub(f"{escape}([{quote}{escape}])|{quote}({quote})", r"\1\2", quoted)

    @cached_property
    def _parts(self) -> tuple[str, str, str]:
        """Patterns of padding, of an opening quote, and of what stands between quotes."""
        quote, escape = re.escape(self.quote), re.escape(self.escape)
        breaks = "" if self.multiline else r"\r\n"
        padding = f"[{self.padding}]*+" if self.padding else ""
        escaped = f"|{escape}[{quote}{escape}]?+" if escape else ""
        inside = _repeated(f"[^{quote}{escape}{breaks}]++|{quote}{quote}{escaped}")
        return padding, (padding if self.trim_left else "") + quote, inside

    @cached_property
    def _cell(self) -> re.Pattern[str]:
        padding, opening, inside = self._parts
        sep = re.escape(self.sep)
        plain = rf"[^{sep}\r\n]*+" if len(self.sep) == 1 else _repeated(rf"(?!{sep})[^\r\n]")
        quoted = f"{opening}({inside}){re.escape(self.quote)}{padding}"
        return re.compile(rf"(?:{quoted}|(?!{opening})({plain}))(?:({sep})|\r\n|\r|\n|\Z)")

    @cached_property
    def _unclosed(self) -> re.Pattern[str]:
        _, opening, inside = self._parts
        return re.compile(rf"{opening}{inside}\Z")


def _repeated(pattern: str) -> str:
    """Without the atomic group, Python before 3.11.5 keeps what the last, failed round had matched."""
    return f"(?>{pattern})*+"


def whole_lines(text: str) -> int:
    """The length up to the last line break. A final CR may be half of one."""
    return max(text.rfind("\n"), text.rfind("\r", 0, len(text) - 1)) + 1


def left_out(rows: Sequence[tuple[str, Record]], text: str, lines_before: int = 0) -> list[LeftOut]:
    """One entry for each reason."""
    found = []
    for reason in dict.fromkeys(reason for reason, _ in rows):
        alike = [row for why, row in rows if why == reason]
        first, last = (lines_before + count_lines(text[: row.start]) + 1 for row in (alike[0], alike[-1]))
        found.append(LeftOut(reason, len(alike), first, last, excerpt(text[alike[0].start : alike[0].end])))
    return found


def excerpt(text: str) -> str:
    text = text.rstrip("\r\n")
    return repr(text[:300]) + "..." * (len(text) > 300)
