"""Kills repartition, prepare and training at random, and compares what they make with unbroken runs."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

# Imported once here, rather than in every forked task.
_PRELOADED = (
    "pandas",
    "airflow_torch.prepare.job",
    "airflow_torch.hooks.spark_torch",
    "airflow_torch.hooks.secrets",
    "airflow_torch.hooks.task_process",
    "airflow_torch.spark.repartition.job",
)


def main(seed: int, kills: int) -> int:
    folder, started = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    _isolate(folder)
    scores = _run(folder, seed, kills)
    _report(scores)
    print(f"\nSeed {seed}: {time.monotonic() - started:.0f} s, {sum(os.times()[:4]):.0f} processor seconds.")
    if any(score.faults for score in scores.values()):
        print(f"Logs and workspaces are kept in {folder}.")
        return 1
    shutil.rmtree(folder)
    return 0


def _isolate(folder: Path) -> None:
    """Before Airflow is imported, since it reads its home once."""
    (folder / "temp").mkdir()
    tempfile.tempdir = None
    os.environ.update(
        AIRFLOW_HOME=str(folder / "airflow"),
        TMPDIR=str(folder / "temp"),
        JAVA_TOOL_OPTIONS="-XX:+UseSerialGC",
    )


def _run(folder: Path, seed: int, kills: int) -> dict[str, Any]:
    from chaos_parts.campaign import Campaign
    from chaos_parts.stages import TODAY, YESTERDAY, Prepare, Repartition, Train, write_window

    from airflow_torch.node.processes import become_subreaper, kill_descendants

    for module in _PRELOADED:
        import_module(module)
    become_subreaper()
    upstream, scores, share, dealt = folder / "source", {}, 0.0, 0
    try:
        write_window(upstream, YESTERDAY)
        rows = Campaign(Repartition(upstream), folder, folder / "temp", seed).unbroken("yesterday")
        prepared = Campaign(Prepare(rows), folder, folder / "temp", seed).unbroken("yesterday")
        write_window(upstream, TODAY)
        for stage, yesterday in (Repartition, rows), (Prepare, prepared), (Train, None):
            share += stage.share
            campaign = Campaign(stage(upstream, yesterday), folder, folder / "temp", seed)
            upstream = campaign.run(round(share * kills) - dealt)
            scores[stage.name] = campaign.score
            dealt += len(campaign.score.kills)
    finally:
        kill_descendants()
    return scores


def _report(scores: dict[str, Any]) -> None:
    from chaos_parts.campaign import FAULTS

    rows = [
        [name, len(s.kills), s.runs, *(s.faults[fault] for fault in FAULTS)] for name, s in scores.items()
    ]
    total = ["all", *map(sum, list(zip(*rows, strict=True))[1:])]
    _table(["operator", "kills", "runs", *FAULTS], [*rows, total])
    spread = [[name, *map(_counts, zip(*s.kills, strict=True))] for name, s in scores.items() if s.kills]
    _table(["operator", "moments", "victims", "signals"], spread)


def _counts(values: tuple[str, ...]) -> str:
    return ", ".join(f"{value} {count}" for value, count in Counter(values).most_common())


def _table(header: list[str], rows: list[list[Any]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=100)
    sys.exit(main(**vars(parser.parse_args())))
