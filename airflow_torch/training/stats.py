"""All ranks' timers as a run's `stats`, and as a timeline in the trace format that Perfetto opens."""

import json
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from airflow_torch.rank.status import rank_status
from airflow_torch.storage.location import Location
from airflow_torch.training.console import warn
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.phase_timer import Span
from airflow_torch.workspace.layout import TIMELINE_NAME

FORMAT_VERSION = 1
MAX_SPANS = 500_000  # of all ranks together


def phase_stats(context: DistributedContext) -> dict[str, Any]:
    """Every rank must call this. The slowest rank is the one that the others wait for in their exchange."""
    context.timer.stop()
    seconds, sent = zip(
        *context.all_gather_object((context.timer.seconds, context.timer.bytes_sent)), strict=True
    )
    busy = [rank["data"] + rank["compute"] + rank["checkpoint"] for rank in seconds]
    return {
        **{f"{phase}_seconds": round(fmean(rank[phase] for rank in seconds), 3) for phase in seconds[0]},
        "bytes_sent": sum(sent) if context.world_size > 1 else 0,
        "slowest_rank": busy.index(max(busy)),
    }


def describe(stats: dict[str, Any], ranks: int) -> str:
    phases = ("data", "compute", "exchange", "checkpoint")
    line = "Time: " + ", ".join(f"{phase} {stats[f'{phase}_seconds']:,.1f} s" for phase in phases) + "."
    if ranks > 1:
        line += (
            f" The ranks sent {stats['bytes_sent'] / 1e6:,.1f} MB under strategy {stats['strategy']!r}; "
            f"rank {stats['slowest_rank']} was the slowest."
        )
    return line


def write_timeline(context: DistributedContext, folder: Location) -> dict[str, str]:
    """Every rank must call this. Returns what `stats` should say of it."""
    spans, file = context.all_gather_object(context.timer.spans), folder / TIMELINE_NAME
    if context.rank:
        return {}
    try:
        with rank_status.slow_io(), file.atomic_write() as draft, draft.open("w") as stream:
            stream.write(f'{{"otherData": {{"version": {FORMAT_VERSION}}}, "traceEvents": [\n')
            stream.write(",\n".join(map(json.dumps, _events(spans))) + "\n]}\n")
    except Exception as error:  # the model matters more
        warn(f"Cannot store the timeline: {error}")
        return {}
    return {"timeline_uri": file.uri}


def _events(ranks: list[list[Span]]) -> Iterator[dict[str, Any]]:
    origin = min((spans[0][1] for spans in ranks if spans), default=0)
    for rank, spans in enumerate(ranks):
        track = {"pid": rank, "tid": rank}
        yield {"ph": "M", "name": "process_name", **track, "args": {"name": f"rank {rank}"}}
        for phase, *edges in spans:
            # Whole microseconds: Perfetto drops a slice that overlaps its neighbour by a rounding error.
            start, end = (round((edge - origin) * 1e6) for edge in edges)
            yield {"ph": "X", "name": phase, **track, "ts": start, "dur": end - start}
