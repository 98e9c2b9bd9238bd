"""The strategies on Fashion-MNIST, with four ranks in network namespaces. It needs root.

python -m benchmarks.strategies [fast slow] [--seeds 3] [--only ddp sharing ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa

from benchmarks.strategies_rank import GOAL, STRATEGIES
from benchmarks.workloads import fashion_mnist
from tests.support.datasets import write_dataset
from tests.support.network import Network, network

RANKS = 4
SLOW_LINK = ["root", "tbf", "rate", "100mbit", "burst", "32kb", "latency", "400ms"]

Runs = dict[str, list[dict[str, Any]]]


def write_images(folder: Path) -> str:
    splits = {}
    for split, name in {"train": "train", "valid": "t10k"}.items():
        pixels, labels = fashion_mnist(name)
        images = pa.FixedSizeListArray.from_arrays(pixels.ravel(), 784)
        splits[split] = pa.table({"pixels": images, "label": labels.astype("int64")})
    return write_dataset(folder, splits).uri


def train(hosts: Network, folder: Path, dataset: str, arguments: list[str]) -> Runs:
    shared = {
        "MASTER_ADDR": hosts.hosts[0].address,
        "MASTER_PORT": "29500",
        "WORLD_SIZE": str(RANKS),
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": "1",
        "AIRFLOW_TORCH_DATASET": dataset,
        "AIRFLOW_TORCH_OUTPUT": str(folder / "output"),
    }
    (results := folder / "results.jsonl").write_text("")
    command = [sys.executable, "-m", "benchmarks.strategies_rank", results, *arguments]
    with ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts.hosts):
            env = {**os.environ, **shared, "RANK": str(rank)}
            ranks.append(subprocess.Popen(host.command(*command), env=env, stdout=subprocess.DEVNULL))
            stack.callback(ranks[-1].kill)
        if any(rank.wait() for rank in ranks):
            raise SystemExit("A rank failed.")
    runs: Runs = defaultdict(list)
    for line in results.read_text().splitlines():
        found = json.loads(line)
        runs[found["name"]].append(found)
    return runs


def mean(runs: list[dict[str, Any]], key: str) -> float:
    return fmean(float("nan") if run[key] is None else run[key] for run in runs)


def print_table(runs: Runs, *, whole: bool) -> None:
    columns = "Accuracy | Payload | Less | On the wire | Less | Seconds | " if whole else ""
    print(f"\n| Strategy | {columns}Steps to {GOAL:.0%} | Seconds to {GOAL:.0%} | Sooner |")
    for name, found in runs.items():
        cells = [name]
        if whole:
            cells.append(f"{mean(found, 'accuracy'):.2%}")
            for key in ("payload", "wire"):
                cells += [
                    f"{mean(found, key) / 1e6:,.1f} MB",
                    f"{mean(runs['ddp'], key) / mean(found, key):.2f}x",
                ]
            cells.append(f"{mean(found, 'seconds'):.1f}")
        seconds = mean(found, "goal_seconds")
        cells += [f"{mean(found, 'goal_step'):.0f}", f"{seconds:.1f}"]
        print("|", " | ".join(cells), f"| {mean(runs['ddp'], 'goal_seconds') / seconds:.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("links", nargs="*", default=["fast", "slow"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=list(STRATEGIES), default=list(STRATEGIES))
    given = parser.parse_args()
    names = list(dict.fromkeys(["ddp", *given.only]))
    with tempfile.TemporaryDirectory() as scratch, network(Path(scratch), RANKS) as hosts:
        folder = Path(scratch)
        dataset, arguments = write_images(folder), ["--seeds", str(given.seeds)]
        if "fast" in given.links:
            print_table(train(hosts, folder, dataset, [*names, *arguments]), whole=True)
        if "slow" in given.links:
            for host in hosts.hosts:  # both directions of each link
                host.run("tc", "qdisc", "add", "dev", "eth0", *SLOW_LINK)
                subprocess.run(["tc", "qdisc", "add", "dev", host.namespace, *SLOW_LINK], check=True)
            print_table(train(hosts, folder, dataset, [*names, *arguments, "--stop-at-goal"]), whole=False)


if __name__ == "__main__":
    main()
