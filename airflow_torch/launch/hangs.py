"""Decides that a job hangs, and which rank is to blame."""

import re
from itertools import dropwhile
from typing import Any

from airflow_torch.errors import HangError

DEFAULT_TIMEOUT = 1800.0
# For torchrun to start the ranks, and for one save.
_START_SECONDS = 900.0
_SAVE_SECONDS = 3600.0
# Frames are told apart by public names alone, so that our files can move.
_WAITING = re.compile(r"torch/(distributed/|nn/parallel/|autograd/)|airflow_torch/training/")
_ALL_RANKS_CALL = re.compile(r'airflow_torch/training/[^"]+", line \d+ in (checkpoint|evaluate|gather)\b')
_START_UP = re.compile(r"airflow_torch/|runpy")


class HangDetector:
    """The job is alive while any rank makes progress: the others may be waiting for it."""

    def __init__(self, timeout: float | None, nodes: int, now: float) -> None:
        """0 turns it off. None is the default for scripts that use the library, and off for others."""
        self._timeout = timeout
        self._nodes = nodes
        self._last_progress = now
        self._ranks: dict[int, list[dict[str, Any]]] = {}
        self._finishing: set[int] = set()
        self._uses_training_library = False

    @property
    def timeout(self) -> float:
        if self._timeout is None:
            return DEFAULT_TIMEOUT if self._uses_training_library else 0
        return self._timeout

    def on_rank_status(self, node: int, ranks: list[dict[str, Any]], now: float) -> None:
        if self._ranks.get(node) != ranks:
            self._ranks[node], self._last_progress = ranks, now
        self._uses_training_library |= any(rank["uses_training_library"] for rank in ranks)

    def on_finishing(self, node: int) -> None:
        """Its ranks have ended, and it may be uploading."""
        self._finishing.add(node)
        self._ranks[node] = []

    def on_output(self, now: float) -> None:
        if not self._uses_training_library:
            self._last_progress = now

    def is_hung(self, now: float) -> bool:
        if len(self._ranks) < self._nodes:  # one still stages its data, or waits for a GPU
            return False
        if len(self._finishing) == self._nodes:
            return False
        ranks = [rank for node in self._ranks.values() for rank in node]
        limit = self.timeout
        if not ranks:
            limit = max(limit, _START_SECONDS)
        elif any(rank["slow_io"] for rank in ranks):  # it saves or loads a checkpoint
            limit += _SAVE_SECONDS
        return self.timeout > 0 and now - self._last_progress > limit


def hang_error(timeout: float, reports: list[dict[str, Any]]) -> HangError:
    reports = sorted(reports, key=lambda report: report["rank"])
    stacks = [f"Rank {r['rank']} on {r['host']}:\n{_main_stack(r['stack'])}" for r in reports]
    advice = "If it was at work, raise hang_timeout, or call run.heartbeat() there."
    inside = [bool(_ALL_RANKS_CALL.search(report["stack"])) for report in reports]
    if any(inside) and not all(inside):
        advice += (
            " Every rank must call run.checkpoint, evaluate and gather: keep them out of `if rank == 0`."
        )
    return HangError(
        "\n\n".join([f"{_name_stuck_ranks(reports)} No progress for {timeout:g} s. {advice}", *stacks])
    )


def _name_stuck_ranks(reports: list[dict[str, Any]]) -> str:
    if not reports:
        return "The ranks did not start."
    if stopped := [report for report in reports if report["stopped"]]:
        return f"{_names(stopped)} stuck: stopped by a signal or a debugger."
    busy = [r for r in reports if not _WAITING.search(_main_stack(r["stack"]).rpartition("\n")[2])]
    if busy and len(busy) < len(reports):
        return f"{_names(busy)} stuck, and the others wait."
    fewest = min(report["collectives"] for report in reports)
    behind = [report for report in reports if report["collectives"] == fewest]
    return f"{_names(behind)} stuck{', and the others wait' if len(behind) < len(reports) else ''}."


def _names(reports: list[dict[str, Any]]) -> str:
    numbers = ", ".join(str(report["rank"]) for report in reports)
    return f"Rank {numbers} is" if len(reports) == 1 else f"Ranks {numbers} are"


def _main_stack(dump: str) -> str:
    """The main thread's frames, the innermost last. faulthandler lists that thread last."""
    frames = [line for line in dump.strip().rpartition("\n\n")[2].splitlines() if line.startswith("  File")]
    program = list(dropwhile(_START_UP.search, reversed(frames)))
    return "\n".join(program or reversed(frames)) or "  (no Python stack: it does not answer signals)"
