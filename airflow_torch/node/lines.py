"""Turns a stream of any bytes into log lines, in bounded memory."""

import re

LONGEST_LINE = 16_384
_REDRAW_SECONDS = 5.0
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")


class LineSplitter:
    """A line that is redrawn with carriage returns, as a progress bar is, shows every few seconds."""

    def __init__(self) -> None:
        self._open = b""  # since the last line end of either kind
        self._drawn = b""  # the last state of a redrawn line, not yet shown
        self._next_redraw = 0.0

    def feed(self, chunk: bytes, now: float) -> list[str]:
        *ended, rest = chunk.split(b"\n")
        lines = []
        for part in ended:
            self._extend(part)
            lines.append(self._open or self._drawn)
            self._open = self._drawn = b""
        self._extend(rest)
        if self._drawn and now >= self._next_redraw:
            lines.append(self._drawn)
            self._drawn, self._next_redraw = b"", now + _REDRAW_SECONDS
        return [text for text in map(_readable, lines) if text]

    def finish(self) -> list[str]:
        return self.feed(b"\n", 0)

    def _extend(self, part: bytes) -> None:
        drawn, carriage_return, rest = (self._open + part).rpartition(b"\r")
        if carriage_return:
            self._drawn = drawn.rstrip(b"\r").rpartition(b"\r")[2][: LONGEST_LINE + 1] or self._drawn
        self._open = rest[: LONGEST_LINE + 1]


def _readable(line: bytes) -> str:
    text = _TERMINAL_CODES.sub("", line[:LONGEST_LINE].decode(errors="backslashreplace")).rstrip()
    return f"{text} [line cut]" if len(line) > LONGEST_LINE else text
