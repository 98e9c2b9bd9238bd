"""Finds the separator, the token column and the tag column of a CoNLL file from its first lines."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.settings.arguments import as_int, nearest

SPAN_TAG = re.compile(r"O|[BI]|[BIESLUM][-_]\S+|\S+-[BI]")
WORD_NUMBER = re.compile(r"[0-9]{1,9}([-.][0-9]+)?")  # CoNLL-U has 1-2 for a contraction, and 1.1 for a gap

_CHUNK_TAG = re.compile(r"O|[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR|PRT|INTJ|CONJP|LST|UCP|NC|VC|PC)")
_BREAK = re.compile(r"\s*\Z|-DOCSTART-(?!\S)")
_BLANKS = re.compile(r"[ \t]+")
_SEPARATORS = {"\t": "\t", "\\t": "\t", " ": " "}
_OPTIONS = ("tokenColumn", "tagColumn", "sep", "comment", "encoding", "charset")
_CHOOSE = "Name the columns, counting from 0, as in options={'tokenColumn': 0, 'tagColumn': 1}."

Rows = list[list[str]]


@dataclass(frozen=True)
class Choices:
    """What the user's options settle."""

    token: int | None = None
    tag: int | None = None
    separator: str | None = None
    comment: str | None = None

    @classmethod
    def parse(cls, options: Mapping[str, str]) -> "Choices":
        """The names of `options` are in lower case."""
        for name in sorted(options.keys() - {name.lower() for name in _OPTIONS}):
            raise ConfigurationError(f"CoNLL has no option {name!r}. {nearest(name, _OPTIONS)}")
        if (separator := options.get("sep")) not in (None, *_SEPARATORS):
            raise ConfigurationError(f"For CoNLL, sep must be a tab or a space, not {separator!r}.")
        token, tag = (
            as_int(name, options[name.lower()]) if name.lower() in options else None for name in _OPTIONS[:2]
        )
        return cls(token, tag, _SEPARATORS.get(separator or ""), options.get("comment"))


@dataclass(frozen=True)
class Columns:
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

    def knows(self, tag: str) -> bool:
        return tag in self.tags or bool(SPAN_TAG.fullmatch(tag))


def cells_of(line: str, separator: str) -> list[str]:
    """Only a tab or a plain space parts cells: a token may be any other kind of space."""
    if separator == "\t":
        return [cell.strip(" ") or cell for cell in line.rstrip(" \t").split("\t")]
    return _BLANKS.split(line.strip(" \t"))


def is_break(line: str) -> bool:
    return _BREAK.match(line) is not None


def looks_like_conll(lines: Sequence[str]) -> bool:
    """Sentences whose every line ends in a tag such as O or B-PER."""
    sentences = _sentences(lines, None)
    rows = [_BLANKS.split(line.rstrip(" \t")) for sentence in sentences for line in sentence]
    return len(sentences) > 1 and all(len(row) > 1 and SPAN_TAG.fullmatch(row[-1]) for row in rows)


def find_columns(lines: Sequence[str], choices: Choices, file: str) -> Columns | None:
    """None where no line is a token for certain."""
    sentences = _sentences(lines, choices.comment) or [[line for line in lines if _is_hashtag(line, choices)]]
    tokens = [line for sentence in sentences for line in sentence]
    if not tokens:
        return None
    with_tabs = sum("\t" in line.rstrip(" \t").lstrip("\t") for line in tokens)
    separator = choices.separator or ("\t" if 2 * with_tabs > len(tokens) else " ")
    tables = [[cells_of(line, separator) for line in sentence] for sentence in sentences]
    widths = [len(row) for table in tables for row in table]
    width = max(dict.fromkeys(widths), key=widths.count)
    if width < 2:
        raise DataError(
            f"A CoNLL line needs a token and a tag, separated by a tab or spaces, and {file} has lines like "
            f"{tokens[widths.index(width)][:200]!r}. Check the file, and format."
        )
    rows = [row for table in tables for row in table if len(row) == width]
    is_numbered = width > 2 and _is_numbered(tables)
    if width > 2 and not is_numbered and choices.token is None and all(row[0].isdigit() for row in rows):
        raise DataError(
            f"The first column of {file} may hold ids, and not tokens, as in {rows[0]}. {_CHOOSE}"
        )
    for option, index in (("tokenColumn", choices.token), ("tagColumn", choices.tag)):
        if not -width <= (index or 0) < width:
            raise ConfigurationError(
                f"{option} is {index}, and {file} has the columns 0 to {width - 1}: {rows[0]}. {_CHOOSE}"
            )
    token = int(is_numbered) if choices.token is None else choices.token % width
    tag = _tag_column(rows, token, file) if choices.tag is None else choices.tag % width
    if tag == token:
        raise ConfigurationError(f"Column {tag} of {file} cannot hold both tokens and tags. {_CHOOSE}")
    if choices.token is None and _has_entities(rows, token) and not _has_spans(rows, tag):
        raise DataError(f"{file} seems to have its tags before its tokens, as in {rows[0]}. {_CHOOSE}")
    tags = frozenset(row[tag] for row in rows)
    return Columns(separator, width, token, tag, is_numbered and token > 0, _has_spans(rows, tag), tags)


def _sentences(lines: Sequence[str], comment: str | None) -> list[list[str]]:
    """Without the lines that may be comments."""
    sentences: list[list[str]] = [[]]
    for line in lines:
        if is_break(line):
            sentences.append([])
        elif comment == "" or not line.startswith(comment or "#"):
            sentences[-1].append(line)
    return [sentence for sentence in sentences if sentence]


def _is_hashtag(line: str, choices: Choices) -> bool:
    cells = cells_of(line, " ")
    is_open = choices.comment is None and not is_break(line) and cells[2:3] != ["="]
    return is_open and len(cells) > 1 and bool(SPAN_TAG.fullmatch(cells[-1]))


def _is_numbered(tables: list[Rows]) -> bool:
    if not all(WORD_NUMBER.fullmatch(row[0]) for table in tables for row in table):
        return False
    counts = [[int(row[0]) for row in table if row[0].isdigit()] for table in tables]
    return any(len(count) > 1 for count in counts) and all(
        count in (list(range(len(count))), list(range(1, len(count) + 1))) for count in counts
    )


def _tag_column(rows: Rows, token: int, file: str) -> int:
    width = len(rows[0])
    others = list(range(token + 1, width)) or list(range(token))
    found = others if len(others) == 1 else [index for index in others if _has_spans(rows, index)]
    if found[-1:] == [width - 1]:  # CoNLL-2003 has phrase chunks before its entities
        found = [index for index in found[:-1] if not _has_chunks(rows, index)] + found[-1:]
    if len(found) != 1:
        could = (
            f"the columns {found} could each hold them" if found else "no column has tags like O and B-PER"
        )
        raise DataError(f"Cannot tell where the tags are in {file}: {could}. A line has {rows[0]}. {_CHOOSE}")
    return found[0]


def _has_spans(rows: Rows, index: int) -> bool:
    """A few odd tags do not hide the column: they are reported with their line."""
    tags = [row[index] for row in rows if row[index] != "O"]
    return not tags or 2 * sum(bool(SPAN_TAG.fullmatch(tag)) for tag in tags) > len(tags)


def _has_entities(rows: Rows, index: int) -> bool:
    return all(SPAN_TAG.fullmatch(row[index]) for row in rows) and any(len(row[index]) > 2 for row in rows)


def _has_chunks(rows: Rows, index: int) -> bool:
    return all(_CHUNK_TAG.fullmatch(row[index]) for row in rows)
