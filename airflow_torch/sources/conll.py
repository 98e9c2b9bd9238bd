"""Reads CoNLL: a token to a line, and a blank line after each sentence, which becomes a row.

The separator, the token column and the tag column are found from a file's first lines.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.settings.arguments import as_int
from airflow_torch.sources.file_reader import FileReader, ReadRequest, check_option_names
from airflow_torch.sources.pieces import Piece
from airflow_torch.sources.text import ENCODING_ADVICE, open_text, parse_encoding
from airflow_torch.storage.location import Location

MOST_TOKENS = 100_000  # in a sentence
LONGEST_LINE = 100_000

_SAMPLE_LINES = 2000
_BATCH_SENTENCES = 1000
_HEADER = re.compile(r"(?i)#? ?(tokens?|words?|form)[ \t]+(\w+[ \t]+)*(tags?|labels?|ner|ner_tags?)[ \t]*")
_METADATA = re.compile(r"#+ +[^\t=]+ =( |$)|#(begin|end) document")
_REMARK = re.compile(r"#+ +\S")
_COMMENT_ADVICE = (
    "Pass options={'comment': '#'} if all such lines are comments, or {'comment': ''} if none is."
)
_SPAN_TAG = re.compile(r"O|[BI]|[BIESLUM][-_]\S+|\S+-[BI]")
_WORD_NUMBER = re.compile(r"[0-9]{1,9}([-.][0-9]+)?")  # CoNLL-U has 1-2 for a contraction, and 1.1 for a gap
_CHUNK_TAG = re.compile(r"O|[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR|PRT|INTJ|CONJP|LST|UCP|NC|VC|PC)")
_BREAK = re.compile(r"\s*\Z|-DOCSTART-(?!\S)")
_BLANKS = re.compile(r"[ \t]+")
_SEPARATORS = {"\t": "\t", "\\t": "\t", " ": " "}
_OPTIONS = ("tokenColumn", "tagColumn", "sep", "comment", "encoding", "charset")
_COLUMN_ADVICE = "Name the columns, counting from 0, as in options={'tokenColumn': 0, 'tagColumn': 1}."


@dataclass(frozen=True)
class ConllLayout:
    separator: str  # a space stands for any run of spaces and tabs
    width: int
    token: int
    tag: int
    is_numbered: bool  # the first column counts the words of each sentence
    has_spans: bool  # its tags are like O and B-PER
    tags: frozenset[str]  # those among the first lines

    def __str__(self) -> str:
        separator = "tabs" if self.separator == "\t" else "spaces"
        return (
            f"{self.width} columns separated by {separator}, tokenColumn {self.token}, tagColumn {self.tag}"
        )

    def is_tag(self, tag: str) -> bool:
        return tag in self.tags or bool(_SPAN_TAG.fullmatch(tag))


class Sentence(NamedTuple):
    tokens: list[str]
    tags: list[str]


def open_conll_reader(request: ReadRequest) -> FileReader:
    if request.schema is not None:
        raise ConfigurationError(
            "CoNLL gives the columns tokens and tags. Leave source_schema out, and change them in refine."
        )
    request.report.record_layouts(request.files, partial(_describe, request.options))  # checks options too
    schema = pa.schema(dict.fromkeys(Sentence._fields, pa.list_(pa.string())))
    return FileReader(schema, partial(_read_piece, request.options), {one.file: 1 for one in request.files})


def _describe(options: Mapping[str, str], piece: Piece) -> str:
    with piece.open() as stream, open_conll(stream, piece.file, options) as parser:
        return f"CoNLL: {parser.layout or 'no tokens'}"


def _read_piece(options: Mapping[str, str], piece: Piece) -> Iterator[list[pa.Array]]:
    with piece.open() as stream, open_conll(stream, piece.file, options) as parser:
        sentences = iter(parser)
        while batch := list(islice(sentences, _BATCH_SENTENCES)):
            yield [pa.array(column, pa.list_(pa.string())) for column in zip(*batch, strict=True)]


@contextmanager
def open_conll(stream: BinaryIO, file: Location, options: Mapping[str, str]) -> Iterator["ConllParser"]:
    """The names of `options` are in lower case."""
    with open_text(stream, file, parse_encoding(options)) as text:
        yield ConllParser(iter(partial(text.readline, LONGEST_LINE + 1), ""), options, str(file))


class ConllParser:
    """Iterate over it once, for the sentences."""

    def __init__(self, lines: Iterable[str], options: Mapping[str, str], file: str) -> None:
        self._options, self._file = options, file
        rest = self._clean_lines(lines)
        sample = list(islice(rest, _SAMPLE_LINES))
        self._lines = chain(sample, rest)
        self.layout = _detect_layout(sample, options, file)

    def __iter__(self) -> Iterator[Sentence]:
        sentence = Sentence([], [])
        for number, line in enumerate(chain(self._lines, [""]), start=1):
            if _BREAK.match(line):
                if sentence.tokens:
                    yield sentence
                    sentence = Sentence([], [])
            elif found := self._token_and_tag(number, line, is_inside=bool(sentence.tokens)):
                sentence.tokens.append(found[0])
                sentence.tags.append(found[1])
                if len(sentence.tokens) > MOST_TOKENS:
                    problem = f"a sentence may have {MOST_TOKENS:,} tokens. End each with a blank line."
                    raise self._error(number, line, problem)

    def _clean_lines(self, lines: Iterable[str]) -> Iterator[str]:
        for number, ended in enumerate(lines, start=1):
            line = ended.removesuffix("\n")
            if "\0" in line:
                raise self._error(
                    number, line, f"it holds a NUL. Remove that. Is it UTF-16? {ENCODING_ADVICE}"
                )
            if len(line) > LONGEST_LINE:
                problem = f"a line may have {LONGEST_LINE:,} characters. Check the file."
                raise self._error(number, line, problem)
            # Joined files have a byte-order mark in the middle. Alone in its cell, it is a token.
            if line.startswith("\ufeff") and (number == 1 or line[1:2] not in ("\t", " ")):
                line = line[1:]
            yield "" if line == "\x1a" or (number == 1 and _HEADER.fullmatch(line)) else line

    def _token_and_tag(self, number: int, line: str, *, is_inside: bool) -> tuple[str, str] | None:
        """None for a line that holds no token."""
        layout, comment = self.layout, self._options.get("comment")
        if comment and line.startswith(comment):
            return None
        may_be_comment = comment is None and line.startswith("#")
        if layout is None:
            if may_be_comment and _REMARK.match(line):
                return None
            raise self._error(number, line, f"no line before it shows the columns. {_COMMENT_ADVICE}")
        cells = _parse_cells(line, layout)
        if may_be_comment:
            if (is_comment := _is_comment(line, cells, layout, is_inside)) is None:
                raise self._error(
                    number, line, f"it may be a comment or a token. Repair it. {_COMMENT_ADVICE}"
                )
            if is_comment:
                return None
        if layout.is_numbered and re.fullmatch(r"\d+[-.]\d+", cells[0]):
            return None
        return self._check_cells(number, line, cells, layout)

    def _check_cells(self, number: int, line: str, cells: list[str], layout: ConllLayout) -> tuple[str, str]:
        wants_spans = "tagcolumn" not in self._options and layout.has_spans and layout.tags != {"O"}
        if len(cells) != layout.width:
            problem = f"the other lines have {layout.width} columns, and it has {len(cells)}. Repair it."
        elif not cells[layout.token] or not cells[layout.tag]:
            problem = f"its {'tag' if cells[layout.token] else 'token'} is empty. Repair it."
        elif wants_spans and not _SPAN_TAG.fullmatch(cells[layout.tag]):
            problem = (
                f"the other tags are like O and B-PER, and {cells[layout.tag]!r} is not. Repair it, or pass "
                f"options={{'tagColumn': {layout.tag}}} to take any tag."
            )
        else:
            return cells[layout.token], cells[layout.tag]
        raise self._error(number, line, problem)

    def _error(self, number: int, line: str, problem: str) -> DataError:
        return DataError(f"Line {number:,} of {self._file} is {line[:200]!r}: {problem}")


def _parse_cells(line: str, layout: ConllLayout) -> list[str]:
    """Among lines with tabs, one with spaces passes only with a clear tag: 'New York' has lost its own."""
    cells = _split_cells(line, layout.separator)
    lacks_token = len(cells) == layout.width - 1 and line[:2] in ("  ", " \t")
    if lacks_token and layout.is_tag(cells[layout.tag - 1]):
        return [" ", *cells]  # its token is a space
    spaced = _split_cells(line, " ") if len(cells) == 1 else []
    return spaced if len(spaced) == layout.width and _SPAN_TAG.fullmatch(spaced[layout.tag]) else cells


def _is_comment(line: str, cells: list[str], layout: ConllLayout, is_inside: bool) -> bool | None:
    """For a line that starts with #. None where it cannot be told."""
    if _METADATA.match(line) or layout.is_numbered:
        return True
    is_remark = bool(_REMARK.match(line))
    if len(cells) != layout.width:
        if len(cells) > 1 and layout.is_tag(cells[-1]) and (is_inside or len(cells) < layout.width):
            return None  # a token that lacks a column, or has one too many
        is_rule = not is_inside and not line.strip("#-=* \t")
        return True if is_remark or is_rule or (not is_inside and " " in line.strip()) else None
    if layout.is_tag(cells[layout.tag]):
        return False
    if layout.separator == "\t":
        return bool(_REMARK.match(cells[0]))
    if is_inside:
        return None if layout.has_spans else False
    return True if is_remark and layout.has_spans else None


def _split_cells(line: str, separator: str) -> list[str]:
    """Only a tab or a plain space separates cells: a token may be any other kind of space."""
    if separator == "\t":
        return [cell.strip(" ") or cell for cell in line.rstrip(" \t").split("\t")]
    return _BLANKS.split(line.strip(" \t"))


def looks_like_conll(lines: Sequence[str]) -> bool:
    """Sentences whose every line ends in a tag such as O or B-PER."""
    sentences = _group_sentences(lines, None)
    rows = [_BLANKS.split(line.rstrip(" \t")) for sentence in sentences for line in sentence]
    return len(sentences) > 1 and all(len(row) > 1 and _SPAN_TAG.fullmatch(row[-1]) for row in rows)


def _detect_layout(lines: Sequence[str], options: Mapping[str, str], file: str) -> ConllLayout | None:
    """None where no line is a token for certain."""
    check_option_names("CoNLL", options, _OPTIONS)
    if (given_sep := options.get("sep")) not in (None, *_SEPARATORS):
        raise ConfigurationError(f"For CoNLL, sep must be a tab or a space, not {given_sep!r}.")
    given = {name: as_int(name, options[name.lower()]) for name in _OPTIONS[:2] if name.lower() in options}
    hashtags = (line for line in lines if "comment" not in options and _is_hashtag(line))
    sentences = _group_sentences(lines, options.get("comment")) or [list(hashtags)]
    tokens = [line for sentence in sentences for line in sentence]
    if not tokens:
        return None
    with_tabs = sum("\t" in line.rstrip(" \t").lstrip("\t") for line in tokens)
    separator = _SEPARATORS.get(given_sep or "") or ("\t" if 2 * with_tabs > len(tokens) else " ")
    tables = [[_split_cells(line, separator) for line in sentence] for sentence in sentences]
    widths = [len(row) for table in tables for row in table]
    width = max(dict.fromkeys(widths), key=widths.count)
    if width < 2:
        raise DataError(
            f"A CoNLL line needs a token and a tag, separated by a tab or spaces, and {file} has lines like "
            f"{tokens[widths.index(width)][:200]!r}. Check the file, and format."
        )
    rows = [row for table in tables for row in table if len(row) == width]
    is_numbered = width > 2 and _is_numbered(tables)
    if width > 2 and not is_numbered and "tokenColumn" not in given and all(row[0].isdigit() for row in rows):
        raise DataError(
            f"The first column of {file} may hold ids, and not tokens, as in {rows[0]}. {_COLUMN_ADVICE}"
        )
    for option, index in given.items():
        if not -width <= index < width:
            raise ConfigurationError(
                f"{option} is {index}, and {file} has the columns 0 to {width - 1}: {rows[0]}. "
                f"{_COLUMN_ADVICE}"
            )
    token = given.get("tokenColumn", int(is_numbered)) % width
    tag = given["tagColumn"] % width if "tagColumn" in given else _find_tag_column(rows, token, file)
    if tag == token:
        raise ConfigurationError(f"Column {tag} of {file} cannot hold both tokens and tags. {_COLUMN_ADVICE}")
    words = [row[token] for row in rows]
    are_tags = all(map(_SPAN_TAG.fullmatch, words)) and max(map(len, words)) > 2
    if "tokenColumn" not in given and are_tags and not _has_spans(rows, tag):
        raise DataError(f"{file} seems to have its tags before its tokens, as in {rows[0]}. {_COLUMN_ADVICE}")
    tags = frozenset(row[tag] for row in rows)
    return ConllLayout(separator, width, token, tag, is_numbered and token > 0, _has_spans(rows, tag), tags)


def _group_sentences(lines: Sequence[str], comment: str | None) -> list[list[str]]:
    """Without the lines that may be comments."""
    runs = (run for is_break, run in groupby(lines, lambda line: bool(_BREAK.match(line))) if not is_break)
    kept = ([line for line in run if comment == "" or not line.startswith(comment or "#")] for run in runs)
    return list(filter(None, kept))


def _is_hashtag(line: str) -> bool:
    cells = [] if _BREAK.match(line) else _split_cells(line, " ")
    return len(cells) > 1 and cells[2:3] != ["="] and bool(_SPAN_TAG.fullmatch(cells[-1]))


def _is_numbered(tables: list[list[list[str]]]) -> bool:
    if not all(_WORD_NUMBER.fullmatch(row[0]) for table in tables for row in table):
        return False
    counts = [[int(row[0]) for row in table if row[0].isdigit()] for table in tables]
    return any(len(count) > 1 for count in counts) and all(
        count in (list(range(len(count))), list(range(1, len(count) + 1))) for count in counts
    )


def _find_tag_column(rows: list[list[str]], token: int, file: str) -> int:
    width = len(rows[0])
    others = list(range(token + 1, width)) or list(range(token))
    found = others if len(others) == 1 else [index for index in others if _has_spans(rows, index)]
    if found[-1:] == [width - 1]:  # CoNLL-2003 has phrase chunks before its entities
        found = [i for i in found if i == width - 1 or not all(_CHUNK_TAG.fullmatch(row[i]) for row in rows)]
    if len(found) != 1:
        could = (
            f"the columns {found} could each hold them" if found else "no column has tags like O and B-PER"
        )
        raise DataError(
            f"Cannot tell where the tags are in {file}: {could}. A line has {rows[0]}. {_COLUMN_ADVICE}"
        )
    return found[0]


def _has_spans(rows: list[list[str]], index: int) -> bool:
    """A few odd tags do not hide the column: they are reported with their line."""
    tags = [row[index] for row in rows if row[index] != "O"]
    return not tags or 2 * sum(bool(_SPAN_TAG.fullmatch(tag)) for tag in tags) > len(tags)
