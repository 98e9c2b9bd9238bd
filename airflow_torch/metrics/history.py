"""The stored metric history: each step once, however many times training was resumed.

Rank 0 appends parts, which are named for their segment (one life of the ranks) and its first step.
`metrics.jsonl` is made from them, leaving out what a later segment went through again.
"""

import io
import json
import math
import re
import time
from collections.abc import Callable, Iterator
from itertools import groupby, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_torch.metrics.sink import Records, Sink
from airflow_torch.storage.location import Location
from airflow_torch.workspace.layout import FIT_PATTERN, HISTORY_NAME, METRIC_PARTS, fit_name

FORMAT_VERSION = 1

Row = dict[str, Any]  # a line of `metrics.jsonl`


class HistorySink(Sink):
    def __init__(self, folder: Location, attempt: int) -> None:
        self._folder = folder
        self._segment = f"{attempt:06d}-{time.time_ns()}"
        self._first_step = 0
        self._marked_step: int | None = None
        self._lines: list[bytes] = []
        self._parts = 0

    def write(self, records: Records) -> None:
        self._lines.append(_as_lines(records))

    def resume(self, step: int) -> None:
        """What was logged so far is dropped: the history has it from the first time."""
        self._first_step, self._lines = step, []

    def flush(self) -> None:
        # An empty first part still marks where this segment began.
        if self._lines or self._first_step != self._marked_step:
            name = f"{self._segment}-{self._first_step}-{self._parts:08d}.jsonl"
            (self._folder / METRIC_PARTS / name).write_bytes(b"".join(self._lines), durable=False)
            self._parts, self._marked_step = self._parts + 1, self._first_step
        self._lines.clear()  # only now, so that the next part makes up for a write that failed

    def close(self) -> None:
        if self._parts or self._lines:
            write_history(self._folder)


class HistoryReader:
    """The rows that `metrics.jsonl` would have now. It is quick to ask again for those that are new."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._last_steps: dict[str, int] = {}  # of the parts that it has read

    def rows(self, after: int = -1) -> Iterator[Row]:
        for step, lines in groupby(self._lines(after), key=_step_of):
            if step > after:
                yield json.loads(_merged(list(lines)))

    def last_row(self) -> Row | None:
        """It may lack some of that step's values."""
        for file, last_step in reversed(_surviving_parts(self._folder)):
            for line in reversed(file.read_bytes().splitlines()):
                if _step_of(line) <= last_step:
                    return dict(json.loads(line))
        return None

    def newest_segment(self) -> str:
        """While it stays the same, rows are only added."""
        parts = _surviving_parts(self._folder)
        return parts[-1][0].name.rpartition("-")[0] if parts else ""

    def _lines(self, after: int) -> Iterator[bytes]:
        parts = _surviving_parts(self._folder)
        if not parts and (whole := self._folder / HISTORY_NAME).exists():  # cleanup removes the parts
            with whole.open() as stream:
                yield from stream
        for file, last_step in parts:
            if self._last_steps.get(file.name, math.inf) > after:
                lines = file.read_bytes().splitlines()
                self._last_steps[file.name] = _step_of(lines[-1]) if lines else -1
                yield from (line for line in lines if _step_of(line) <= last_step)


def replay(folder: Location, sink: Sink, check_stop: Callable[[], None]) -> None:
    """Feeds `metrics.jsonl` to a sink that runs in the task, after the ranks have ended."""
    names: dict[str, float] = {}
    with (folder / HISTORY_NAME).open() as stream:
        rows = map(json.loads, stream)
        while batch := list(islice(rows, 1000)):
            check_stop()
            values = [{n: math.nan if v is None else v for n, v in row["metrics"].items()} for row in batch]
            for of_step in values:
                names |= of_step
            sink.write(Records([r["step"] for r in batch], [r["time"] for r in batch], values, list(names)))
    sink.flush()
    sink.close()


def fit_folder(parent: Location, fit: int) -> Location:
    """Steps begin anew in a later fit, so it keeps its files apart from the first's."""
    return parent / fit_name(fit) if fit > 1 else parent


def fit_folders(run: Location) -> list[Location]:
    return [run, *(child for child in run.children() if re.fullmatch(FIT_PATTERN, child.name))]


def write_history(folder: Location) -> None:
    if not (folder / METRIC_PARTS).exists():
        return
    with (folder / HISTORY_NAME).atomic_write() as draft, draft.open("wb") as stream:
        for _, group in groupby(_surviving_lines(folder), key=_step_of):
            stream.write(_merged(list(group)))


def rows_between(folder: Location, after: int, until: int, most_bytes: int) -> list[dict[str, Any]]:
    """In order. If they are more than `most_bytes` in all, the earliest are left out."""
    lines: list[bytes] = []
    for file, last_step in reversed(_surviving_parts(folder)):
        for line in reversed(file.read_bytes().splitlines()):
            if (step := _step_of(line)) > min(until, last_step):
                continue
            if step <= after or (most_bytes := most_bytes - len(line)) < 0:
                return list(map(json.loads, reversed(lines)))
            lines.append(line)
    return list(map(json.loads, reversed(lines)))


def metrics_of_step(folder: Location, step: int) -> dict[str, float | None]:
    """What holds for this step's weights: its own values, and earlier ones that no later one replaced."""
    values: dict[str, float | None] = {}
    its_own: set[str] = set()
    for row in map(json.loads, _surviving_lines(folder)):
        if row["step"] > step:
            for name in row["metrics"].keys() - its_own:
                values.pop(name, None)
        else:
            values |= row["metrics"]
            its_own.update(row["metrics"] if row["step"] == step else ())
    return values


def _as_lines(records: Records) -> bytes:
    """Arrow prints numbers far faster than Python, and off the GIL."""
    join = pc.binary_join_element_wise
    pairs = [(f"{json.dumps(name)}: ", _json_numbers(column)) for name, column in records.columns.items()]
    if any(numbers.null_count for _, numbers in pairs):
        members = [join(*(join(*pair, "") for pair in pairs), ", ", null_handling="skip")]
    else:  # every step has every metric, and one pass will do
        members = [
            part for place, (key, numbers) in enumerate(pairs) for part in (", " * bool(place) + key, numbers)
        ]
    lines = join(
        *(f'{{"version": {FORMAT_VERSION}, "step": ', _text(pa.array(records.steps))),
        *(', "time": ', _text(pc.round(pa.array(records.times), 3))),
        *(', "metrics": {', *members, "}}\n", ""),
    )
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer().to_pybytes()


def _text(numbers: pa.Array) -> pa.Array:
    return numbers.cast(pa.string())


def _json_numbers(column: pa.Array) -> pa.Array:
    is_finite = pc.is_finite(column)
    return pc.if_else(is_finite, _text(column), "null") if is_finite.false_count else _text(column)


def _step_of(line: bytes) -> int:
    """Parsing each whole line would take longer than all the logging did."""
    start = line.index(b'"step":') + len(b'"step":')
    return int(line[start : line.index(b",", start)])


def _merged(lines: list[bytes]) -> bytes:
    if len(lines) == 1:
        return lines[0]
    rows = [json.loads(line) for line in lines]
    values = {name: value for row in rows for name, value in row["metrics"].items()}
    return json.dumps({**rows[-1], "metrics": values}).encode() + b"\n"


def _surviving_lines(folder: Location) -> Iterator[bytes]:
    for file, last_step in _surviving_parts(folder):
        lines = io.BytesIO(file.read_bytes())
        yield from (line for line in lines if last_step == math.inf or _step_of(line) <= last_step)


def _surviving_parts(folder: Location) -> list[tuple[Location, float]]:
    """Each with the last of its steps that no later segment went through again."""
    parts = [part for part in (folder / METRIC_PARTS).children() if part.name.endswith(".jsonl")]
    # By segment, so that what one stored before it resumed gives way to what it stored after.
    by_segment = {
        (attempt, began): (int(first_step), list(files))
        for (attempt, began, first_step), files in groupby(parts, lambda part: part.name.split("-")[:3])
    }
    segments = list(by_segment.values())
    # A segment that never got past step 0 may have died on its way to resuming.
    segments = [(first, files) for first, files in segments if first or _has_moved(files)] or segments[-1:]
    return [
        (file, min((first_step for first_step, _ in segments[index + 1 :]), default=math.inf))
        for index, (_, files) in enumerate(segments)
        for file in files
    ]


def _has_moved(files: list[Location]) -> bool:
    return any(_step_of(line) for file in files for line in file.read_bytes().splitlines()[-1:])
