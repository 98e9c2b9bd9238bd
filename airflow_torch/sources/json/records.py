"""Cuts JSON into records, however it is laid out, and checks each. It needs no Spark."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from airflow_torch.errors import DataError
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.text import open_text, strictly_decoded

LONGEST_RECORD = 64 << 20  # characters
DEEPEST_NESTING = 32

_CHUNK = 1 << 20
_SAMPLE = 1 << 16
_LONGEST_WORD = 16  # such as -Infinity or an escape: an error this near the end may be a cut
_FORMS = {"lines": "a record to a line", "array": "an array", "records": "records that span lines"}
_GAP = re.compile(r"[ \t\r\n\ufeff\x1a]*")  # joined files have byte-order marks in the middle

Record = tuple[str, dict[str, Any] | None]  # its text, and its value unless it is bad


@dataclass(frozen=True)
class Layout:
    form: str  # a key of _FORMS
    encoding: str
    is_packed: bool

    @property
    def can_cut(self) -> bool:
        return self.form == "lines" and self.encoding in ("utf-8", "utf-8-sig") and not self.is_packed

    def __str__(self) -> str:
        return f"{_FORMS[self.form]}, {self.encoding}" + ", packed" * self.is_packed


@dataclass(frozen=True)
class JsonReader:
    encoding: str | None = None
    passes_bad_lines: bool = False  # for a mode in which Spark deals with them

    def layout(self, piece: Piece) -> Layout:
        with piece.open() as stream, open_text(stream, piece.file, self.encoding) as text:
            return Layout(_form(text.read(_SAMPLE)), text.encoding, text.buffer is not stream)

    def records(self, piece: Piece) -> Iterator[Record]:
        by_line = self.passes_bad_lines and self.layout(piece).form == "lines"
        with piece.open() as stream:
            chunks = self._chunks(stream, piece)
            yield from _lines(chunks, piece) if by_line else _Scanner(chunks, piece)

    def _chunks(self, stream: BinaryIO, piece: Piece) -> Iterator[str]:
        if piece.count > 1:
            with strictly_decoded(piece.file):
                yield from _whole_lines(stream, piece)
        else:
            with open_text(stream, piece.file, self.encoding) as text:
                yield from iter(partial(text.read, _CHUNK), "")


def _form(sample: str) -> str:
    if sample.lstrip(" \t\n\ufeff").startswith("["):
        return "array"
    whole = sample.split("\n")[: -1 if len(sample) == _SAMPLE else None]
    lines = [line for raw in whole if (line := raw.strip(" \t\ufeff"))]
    closed = sum(line.startswith("{") and line.endswith("}") for line in lines)
    return "lines" if 2 * closed >= len(lines) else "records"


def _whole_lines(stream: BinaryIO, piece: Piece) -> Iterator[str]:
    """The lines that begin in this piece. A record that spans the cut is an error, never a misread."""

    def rest_of_line() -> bytes:
        if len(line := stream.readline(LONGEST_RECORD + 1)) > LONGEST_RECORD:
            raise _too_long(piece)
        return line

    extent = piece.share(piece.size)
    if extent.start:
        stream.seek(extent.start - 1)
        rest_of_line()
    while (start := stream.tell()) < extent.stop:
        chunk = stream.read(min(4 * _CHUNK, extent.stop - start))
        if not chunk:
            raise DataError(f"{piece.file} was changed while it was being read. Run the task again.")
        yield (chunk if chunk.endswith(b"\n") else chunk + rest_of_line()).decode()


def _too_long(piece: Piece) -> DataError:
    return DataError(
        f"{piece.file} has a JSON record or line of over {LONGEST_RECORD >> 20} MiB. If one object wraps all "
        "the rows, write them one to a line instead."
    )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError(f"The key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _lines(chunks: Iterable[str], piece: Piece) -> Iterator[Record]:
    rest = ""
    for chunk in chunks:
        *lines, rest = re.split(r"[\r\n]", rest + chunk)
        if len(rest) > LONGEST_RECORD:
            raise _too_long(piece)
        yield from (_tried(line) for raw in lines if (line := raw.strip(" \t\ufeff")))
    if line := rest.strip(" \t\ufeff"):
        yield _tried(line)


def _tried(line: str) -> Record:
    try:
        value = _DECODER.decode(line)
    except (ValueError, RecursionError):
        value = None
    return line, value if isinstance(value, dict) else None


class _Scanner:
    """Objects and arrays of objects, one after another. It holds one chunk, or one record if that is more."""

    def __init__(self, chunks: Iterator[str], piece: Piece) -> None:
        self._chunks, self._piece = chunks, piece
        self._text, self._at, self._lines_before = "", 0, 0

    def __iter__(self) -> Iterator[Record]:
        while sign := self._next_sign():
            if sign == "[":
                yield from self._array()
            else:
                yield self._record(sign)

    def _array(self) -> Iterator[Record]:
        self._at += 1
        sign = self._next_sign()
        if sign != "]":
            yield self._record(sign)
            while (sign := self._next_sign()) == ",":
                self._at += 1
                yield self._record(self._next_sign())
        if sign != "]":
            raise self._error("Expecting , or ]" if sign else "The file ends inside an array")
        self._at += 1

    def _record(self, sign: str) -> Record:
        if sign != "{":
            raise self._error("A record must be an object, in braces" if sign else "The file ends too soon")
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
                if end - self._at > LONGEST_RECORD:
                    raise _too_long(self._piece)
                start, self._at = self._at, end
                return self._text[start:end], value

    def _next_sign(self) -> str:
        """The next character that is not blank. Empty at the end."""
        while True:
            self._at = _GAP.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        """At least as much again, so that a long record is parsed only a few times."""
        pending = len(self._text) - self._at
        if pending > LONGEST_RECORD:
            raise _too_long(self._piece)
        more, size = [], 0
        for chunk in self._chunks:
            more.append(chunk)
            if (size := size + len(chunk)) > pending:
                break
        if size:
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return size > 0

    def _error(self, problem: str, fault: int = 0) -> DataError:
        piece, text, start = self._piece, self._text, self._at
        line = self._lines_before + text.count("\n", 0, start) + 1
        place = "" if piece.index else f" at line {line:,}"
        end = text.find("\n", max(start, fault))
        shown = text[start : len(text) if end < 0 else end].rstrip()
        if len(shown) > 300:
            near = max(fault - start - 100, 100)
            shown = f"{shown[:100]} ... {shown[near : near + 200]}"
        spans = " If its records span lines, pass options={'multiLine': True}." if piece.count > 1 else ""
        return DataError(
            f"Malformed JSON in {piece.file}{place}. {problem}: {shown!r}. Repair or remove it.{spans}"
        )
