"""Tells a file's encoding, and turns its bytes into text. No byte is ever replaced."""

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from airflow_torch.errors import ConfigurationError, DataError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Almost any bytes are valid cp1252. These are UTF-8, or a word in a script that cp1252 lacks.
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\x9f\xa1-\xbf][\x80-\xbf]|[\xa1-\xff]{4}"
)
_CURE = "Save it as UTF-8, or name its encoding, as in options={'encoding': 'cp1251'}."


class NotUtf8Error(DataError):
    """UTF-8 was a guess, so cp1252 is worth a try."""


@dataclass(frozen=True)
class Encoding:
    name: str
    is_guess: bool = False

    @property
    def keeps_line_feeds(self) -> bool:
        """Whether the byte 10 is always a line break."""
        return self.name in ("utf-8", "ascii") or self.name.startswith(("cp125", "iso8859"))


WESTERN = Encoding("cp1252", is_guess=True)


def encoding_of(head: bytes, given: str | None) -> tuple[Encoding, int]:
    """The encoding to try first, and the length of the byte-order mark."""
    mark, marked = next(((m, name) for m, name in _MARKS.items() if head.startswith(m)), (b"", ""))
    order = "le" if head[1:2000:2].count(0) > head[:2000:2].count(0) else "be"
    if given is None:
        is_wide = 4 * head[:200].count(0) >= len(head[:200]) > 0
        return Encoding(marked or (f"utf-16-{order}" if is_wide else "utf-8"), not marked), len(mark)
    try:
        "a".encode(given)
        name = codecs.lookup(given).name.removesuffix("-sig")
    except (LookupError, ValueError):
        raise ConfigurationError(f"The option encoding must be like 'cp1252', not {given!r}.") from None
    if marked.startswith(name):
        return Encoding(marked), len(mark)
    return Encoding(f"{name}-{order}" if name in ("utf-16", "utf-32") else name), 0


def decoded(
    chunks: Iterable[bytes], encoding: Encoding, file: str, *, is_whole: bool = True
) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding.name)()
    try:
        for chunk in chunks:
            if encoding == WESTERN and (odd := _NOT_WESTERN.search(chunk)):
                near = chunk[max(0, odd.start() - 20) : odd.end() + 20]
                raise DataError(f"{file} is neither UTF-8 nor cp1252 throughout: it holds {near!r}. {_CURE}")
            yield decoder.decode(chunk)
        yield decoder.decode(b"", is_whole)
    except UnicodeDecodeError as error:
        kind = NotUtf8Error if encoding == Encoding("utf-8", is_guess=True) else DataError
        near = bytes(error.object[max(0, error.start - 20) : error.end + 20])
        tried = "UTF-8 or cp1252" if encoding == WESTERN else encoding.name
        raise kind(f"{file} is not {tried} text: it holds {near!r}. {_CURE}") from None
