"""Says which rank is to blame for a hang, by the stacks of all."""

import re
from itertools import dropwhile
from typing import Any

from airflow_torch.errors import HangError

# Frames are told apart by public names alone, so that our files can move.
_WAITING = re.compile(r"torch/(distributed/|nn/parallel/|autograd/)|airflow_torch/training/")
_ALL_RANKS_CALL = re.compile(r'airflow_torch/training/[^"]+", line \d+ in (checkpoint|evaluate|gather)\b')
_START_UP = re.compile(r"airflow_torch/|runpy")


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
