"""Parses CoNLL: a token to a line, and a blank line after each sentence. It needs no Spark."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import BinaryIO, NamedTuple

from airflow_torch.errors import DataError
from airflow_torch.sources.conll.columns import SPAN_TAG, Choices, Columns, cells_of, find_columns, is_break
from airflow_torch.sources.text import ENCODING_CURE, given_encoding, open_text
from airflow_torch.storage.location import Location

MOST_TOKENS = 100_000  # in a sentence
LONGEST_LINE = 100_000

_SAMPLE_LINES = 2000
_HEADER = re.compile(r"(?i)#? ?(tokens?|words?|form)[ \t]+(\w+[ \t]+)*(tags?|labels?|ner|ner_tags?)[ \t]*")
_METADATA = re.compile(r"#+ +[^\t=]+ =( |$)|#(begin|end) document")
_REMARK = re.compile(r"#+ +\S")
_SETTLE = "Pass options={'comment': '#'} if all such lines are comments, or {'comment': ''} if none is."


class Sentence(NamedTuple):
    tokens: list[str]
    tags: list[str]


@contextmanager
def open_conll(stream: BinaryIO, file: Location, options: Mapping[str, str]) -> Iterator["Parser"]:
    """The names of `options` are in lower case."""
    with open_text(stream, file, given_encoding(options)) as text:
        yield Parser(iter(partial(text.readline, LONGEST_LINE + 1), ""), Choices.parse(options), str(file))


class Parser:
    """Iterate over it once, for the sentences."""

    def __init__(self, lines: Iterable[str], choices: Choices, file: str) -> None:
        self._choices, self._file = choices, file
        rest = self._cleaned(lines)
        sample = list(islice(rest, _SAMPLE_LINES))
        self._lines = chain(sample, rest)
        self.columns = find_columns(sample, choices, file)

    def __iter__(self) -> Iterator[Sentence]:
        sentence = Sentence([], [])
        for number, line in enumerate(self._lines, start=1):
            if is_break(line):
                if sentence.tokens:
                    yield sentence
                    sentence = Sentence([], [])
            elif found := self._token_and_tag(number, line, is_inside=bool(sentence.tokens)):
                sentence.tokens.append(found[0])
                sentence.tags.append(found[1])
                if len(sentence.tokens) > MOST_TOKENS:
                    problem = f"a sentence may have {MOST_TOKENS:,} tokens. End each with a blank line."
                    raise self._error(number, line, problem)
        if sentence.tokens:
            yield sentence

    def _cleaned(self, lines: Iterable[str]) -> Iterator[str]:
        for number, ended in enumerate(lines, start=1):
            line = ended.removesuffix("\n")
            if "\0" in line:
                raise self._error(number, line, f"it holds a NUL. Remove that. Is it UTF-16? {ENCODING_CURE}")
            if len(line) > LONGEST_LINE:
                problem = f"a line may have {LONGEST_LINE:,} characters. Check the file."
                raise self._error(number, line, problem)
            # Joined files have a byte-order mark in the middle. Alone in its cell, it is a token.
            if line.startswith("\ufeff") and (number == 1 or line[1:2] not in ("\t", " ")):
                line = line[1:]
            yield "" if line == "\x1a" or (number == 1 and _HEADER.fullmatch(line)) else line

    def _token_and_tag(self, number: int, line: str, *, is_inside: bool) -> tuple[str, str] | None:
        """None for a line that holds no token."""
        columns, comment = self.columns, self._choices.comment
        if comment and line.startswith(comment):
            return None
        may_be_comment = comment is None and line.startswith("#")
        if columns is None:
            if may_be_comment and _REMARK.match(line):
                return None
            raise self._error(number, line, f"no line before it shows the columns. {_SETTLE}")
        cells = _cells(line, columns)
        if may_be_comment:
            if (is_comment := _is_comment(line, cells, columns, is_inside)) is None:
                raise self._error(number, line, f"it may be a comment or a token. Repair it. {_SETTLE}")
            if is_comment:
                return None
        if columns.is_numbered and re.fullmatch(r"\d+[-.]\d+", cells[0]):
            return None
        return self._checked(number, line, cells, columns)

    def _checked(self, number: int, line: str, cells: list[str], columns: Columns) -> tuple[str, str]:
        wants_spans = self._choices.tag is None and columns.has_spans and columns.tags != {"O"}
        if len(cells) != columns.width:
            problem = f"the other lines have {columns.width} columns, and it has {len(cells)}. Repair it."
        elif not cells[columns.token] or not cells[columns.tag]:
            problem = f"its {'tag' if cells[columns.token] else 'token'} is empty. Repair it."
        elif wants_spans and not SPAN_TAG.fullmatch(cells[columns.tag]):
            problem = (
                f"the other tags are like O and B-PER, and {cells[columns.tag]!r} is not. Repair it, or pass "
                f"options={{'tagColumn': {columns.tag}}} to take any tag."
            )
        else:
            return cells[columns.token], cells[columns.tag]
        raise self._error(number, line, problem)

    def _error(self, number: int, line: str, problem: str) -> DataError:
        return DataError(f"Line {number:,} of {self._file} is {line[:200]!r}: {problem}")


def _cells(line: str, columns: Columns) -> list[str]:
    """Among lines with tabs, one with spaces passes only with a clear tag: 'New York' has lost its own."""
    cells = cells_of(line, columns.separator)
    lacks_token = len(cells) == columns.width - 1 and line[:2] in ("  ", " \t")
    if lacks_token and columns.knows(cells[columns.tag - 1]):
        return [" ", *cells]  # its token is a space
    spaced = cells_of(line, " ") if len(cells) == 1 else []
    return spaced if len(spaced) == columns.width and SPAN_TAG.fullmatch(spaced[columns.tag]) else cells


def _is_comment(line: str, cells: list[str], columns: Columns, is_inside: bool) -> bool | None:
    """For a line that starts with #. None where it cannot be told."""
    if _METADATA.match(line) or columns.is_numbered:
        return True
    is_remark = bool(_REMARK.match(line))
    if len(cells) != columns.width:
        if len(cells) > 1 and columns.knows(cells[-1]) and (is_inside or len(cells) < columns.width):
            return None  # a token that lacks a column, or has one too many
        is_rule = not is_inside and not line.strip("#-=* \t")
        return True if is_remark or is_rule or (not is_inside and " " in line.strip()) else None
    if columns.knows(cells[columns.tag]):
        return False
    if columns.separator == "\t":
        return bool(_REMARK.match(cells[0]))
    if is_inside:
        return None if columns.has_spans else False
    return True if is_remark and columns.has_spans else None
