"""One rank of the strategies benchmark. The strategies take turns, seed by seed."""

import argparse
import json
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

from airflow_torch import ParameterAveraging, ParameterSharing, training
from airflow_torch.rank.status import rank_status

STRATEGIES: dict[str, Any] = {
    "ddp": "ddp",
    "averaging": "averaging",
    "averaging-20": ParameterAveraging(averaging_frequency=20),
    "sharing": "sharing",
    "steered": ParameterSharing(target_density=0.008),
    "powersgd": "powersgd",
}
PIXEL_MEAN, PIXEL_DEVIATION = 72.9, 90.0
EPOCHS = 3
GOAL = 0.84
CHECK_EVERY = 20  # steps; a multiple of the averaging frequency, so that checking adds no average


def sent() -> int:
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent


def train(name: str, seed: int, stop_at_goal: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"name": name, "goal_step": None, "goal_seconds": None, "seconds": 0.0, "wire": 0}
    with training.start(seed=seed, strategy=STRATEGIES[name]) as run:
        rows, valid = run.loader("train", batch_size=64), run.loader("valid", batch_size=2500, shuffle=False)
        model = run.wrap(nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)))
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps := EPOCHS * len(rows))

        def scores(batch: dict[str, torch.Tensor]) -> torch.Tensor:
            return model((batch["pixels"] - PIXEL_MEAN) / PIXEL_DEVIATION)

        dist.barrier()
        began, before = perf_counter(), sent()
        for batch in (batch for _ in range(EPOCHS) for batch in rows):
            run.backward(nn.functional.cross_entropy(scores(batch), batch["label"]))
            run.step(optimizer)
            schedule.step()
            if run.global_step == steps or not (found["goal_step"] or run.global_step % CHECK_EVERY):
                # Checking counts neither as time nor as traffic.
                found["seconds"] += perf_counter() - began
                found["wire"] += sent() - before
                found["accuracy"] = run.evaluate(valid, lambda b: scores(b).argmax(1) == b["label"])
                if found["accuracy"] >= GOAL and not found["goal_step"]:
                    found |= {"goal_step": run.global_step, "goal_seconds": found["seconds"]}
                    if stop_at_goal:
                        break
                began, before = perf_counter(), sent()
    dist.all_reduce(wire := torch.tensor(found["wire"]))
    assert rank_status.result is not None
    return {**found, "wire": int(wire), "payload": rank_status.result["stats"]["bytes_sent"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--seeds", type=int, required=True)
    parser.add_argument("--stop-at-goal", action="store_true")
    given = parser.parse_args()
    dist.init_process_group("gloo")
    for seed in range(given.seeds):
        for name in given.names:
            line = json.dumps(train(name, seed, given.stop_at_goal))
            if dist.get_rank() == 0:
                print(line, file=sys.stderr)
                with given.results.open("a") as results:
                    print(line, file=results)
    dist.destroy_process_group()
