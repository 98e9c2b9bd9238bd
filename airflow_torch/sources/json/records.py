"""Cuts JSON into records, however it is laid out, and checks each."""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa

from airflow_torch.errors import DataError
from airflow_torch.sources.json.types import DEEPEST_NESTING, JsonScan
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.text import line_start, open_text, text_chunks

LONGEST_RECORD = 64 << 20  # characters
LINES = "a record to a line"

_CHUNK = 1 << 20
_SAMPLE = 1 << 16
_MOST_CELLS = 1 << 27  # characters times keys: Arrow fills in a null for each key that a record lacks
_LONGEST_WORD = 16  # such as -Infinity or an escape: an error this near the end may be a cut
_GAP = re.compile(r"[ \t\r\n\ufeff\x1a]*")  # joined files have byte-order marks in the middle

_Block = tuple[str, pa.Table | None]  # a record on each line, and their columns if Arrow has parsed them
_Record = tuple[str, dict[str, Any] | None]  # its text, and its value unless it is a bad line


@dataclass(frozen=True)
class JsonReader:
    encoding: str = "utf-8"
    keeps_bad_lines: bool = False  # for a mode in which Spark deals with them

    def layout(self, piece: Piece) -> str:
        """Only a file that is just LINES can be cut."""
        with piece.open() as stream, open_text(stream, piece.file, self.encoding) as text:
            sample, is_compressed = text.read(_SAMPLE), text.buffer is not stream
        whole = sample.split("\n")[: -1 if len(sample) == _SAMPLE else None]
        lines = [line for raw in whole if (line := raw.strip(" \t\ufeff"))]
        closed = sum(line.startswith("{") and line.endswith("}") for line in lines)
        form = LINES if 2 * closed >= len(lines) else "records that span lines"
        return (
            "an array" if sample.lstrip(" \t\n\ufeff").startswith("[") else form
        ) + ", packed" * is_compressed

    def scan(self, pieces: Iterable[Piece]) -> JsonScan:
        scan = JsonScan()
        for piece in pieces:
            for lines, _ in self.blocks(piece, scan):
                scan.lines += lines.count("\n") + 1
                if scan.limit_error:
                    raise scan.limit_error
        return scan

    def blocks(self, piece: Piece, scan: JsonScan) -> Iterator[_Block]:
        """The records of the piece, some at a time. What is new in them is added to `scan`."""
        by_line = self.keeps_bad_lines and self.layout(piece).startswith(LINES)
        with piece.open() as stream:
            splitter = _RecordSplitter(self._chunks(stream, piece), piece, by_line)
            while True:
                length = min(_CHUNK, _MOST_CELLS // len(scan.traits))
                if not scan.limit_error and (block := splitter.parse_lines(length, scan.parse_if_known)):
                    yield block
                elif records := list(splitter.records(min(_SAMPLE, length))):
                    scan.add_records([value for _, value in records], str(piece.file))
                    yield "\n".join(text.replace("\n", " ") for text, _ in records), None
                else:
                    return

    def _chunks(self, stream: BinaryIO, piece: Piece) -> Iterator[str]:
        """The lines that begin in this piece. A record that spans a cut is an error, never a misread."""
        share, extent = piece.share(piece.size), None
        if piece.count > 1:
            extent = range(line_start(stream, share.start), line_start(stream, share.stop))
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        return map(line_ends.decode, text_chunks(stream, piece.file, self.encoding, _CHUNK, extent))


def _dict_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(f"The key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_dict_without_repeats)


class _RecordSplitter:
    """Objects and arrays of objects, one after another. It holds one chunk, or one record if that is more."""

    def __init__(self, chunks: Iterator[str], piece: Piece, by_line: bool) -> None:
        self._chunks, self._piece, self._by_line = chunks, piece, by_line
        self._text, self._at, self._lines_before = "", 0, 0
        self._is_in_array = False

    def parse_lines(self, length: int, parse: Callable[[str], pa.Table | None]) -> _Block | None:
        """The next lines, if each is one record and `parse` takes them."""
        if self._is_in_array or self._peek() != "{":
            return None
        if len(self._text) - self._at < _SAMPLE:
            self._read_more()
        end = self._text.rfind("}\n", self._at, self._at + length)
        lines = self._text[self._at : end + 1]
        breaks = lines.count("\n")
        rows = parse(lines) if lines and lines.count("}\n{") == breaks else None
        if rows is None or rows.num_rows != breaks + 1:
            return None
        self._at = end + 1
        return lines, rows

    def records(self, length: int) -> Iterator[_Record]:
        """The next ones, until they have that many characters."""
        while length > 0 and (record := self._next_line() if self._by_line else self._next_record()):
            length -= len(record[0])
            yield record

    def _next_record(self) -> _Record | None:
        while (char := self._peek()) or self._is_in_array:
            if not self._is_in_array and char != "[":
                return self._next_object()
            if self._is_in_array and char not in (",", "]"):
                raise self._error("Expecting , or ]" if char else "The file ends inside an array")
            self._at, self._is_in_array = self._at + 1, char != "]"
            if char == "," or (char == "[" and self._peek() != "]"):
                return self._next_object()
        return None

    def _next_line(self) -> _Record | None:
        if not self._peek():
            return None
        while (end := self._text.find("\n", self._at)) < 0 and self._read_more():
            pass
        start, self._at = self._at, len(self._text) if end < 0 else end
        line = self._text[start : self._at].rstrip(" \t")
        with suppress(ValueError, RecursionError):
            return line, value if isinstance(value := _DECODER.decode(line), dict) else None
        return line, None

    def _next_object(self) -> _Record:
        if (char := self._peek()) != "{":
            raise self._error("A record must be an object, in braces" if char else "The file ends too soon")
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.pos > len(self._text) - _LONGEST_WORD or "Unterminated" in error.msg
                if not (may_be_cut and self._read_more()):
                    raise self._error(error.msg.removesuffix(" at"), error.pos) from None
            except ValueError as error:
                raise self._error(str(error).partition(";")[0]) from None
            except RecursionError:
                raise self._error(f"It nests more than {DEEPEST_NESTING} levels deep") from None
            else:
                self._check_length(end - self._at)
                start, self._at = self._at, end
                return self._text[start:end], value

    def _peek(self) -> str:
        """The next character that is not blank. Empty at the end."""
        while True:
            self._at = _GAP.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        """About as much again, so that a long record is parsed only a few times."""
        self._check_length(pending := len(self._text) - self._at)
        if more := "".join(islice(filter(None, self._chunks), pending // _CHUNK + 1)):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _check_length(self, length: int) -> None:
        if length > LONGEST_RECORD:
            raise DataError(
                f"{self._piece.file} has a JSON record or line of over {LONGEST_RECORD >> 20} MiB. If one "
                "object wraps all the rows, write them one to a line instead."
            )

    def _error(self, problem: str, fault: int = 0) -> DataError:
        piece, text, start = self._piece, self._text, self._at
        place = "" if piece.index else f" at line {self._lines_before + text.count(chr(10), 0, start) + 1:,}"
        end = text.find("\n", max(start, fault))
        shown = text[start : len(text) if end < 0 else end].rstrip()
        if len(shown) > 300:
            near = max(fault - start - 100, 100)
            shown = f"{shown[:100]} ... {shown[near : near + 200]}"
        spans = " If its records span lines, pass options={'multiLine': True}." if piece.count > 1 else ""
        return DataError(
            f"Malformed JSON in {piece.file}{place}. {problem}: {shown!r}. Repair or remove it.{spans}"
        )
