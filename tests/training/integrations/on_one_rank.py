"""What the frameworks' scenarios on one rank share: 80 rows, 10 steps an epoch."""

import itertools
import json
import os
import resource
import sys
import traceback
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from airflow_torch.errors import AirflowTorchError
from airflow_torch.rank.status import rank_status
from airflow_torch.settings import environment
from airflow_torch.training import Loader, fits

FOLDER, DATASET = Path(sys.argv[1]), sys.argv[2]
YESTERDAY, GROWN, REFITTED = sys.argv[3:]  # of the cities b, c and d; then twice with a too


class CrashError(Exception):
    pass


def new_try(name, seed=0, **settings):
    folder = str(FOLDER / name)
    os.environ[environment.CHECKPOINTS] = checkpoints = f"{folder}/checkpoints"
    os.environ[environment.SETTINGS] = json.dumps(
        {"folder": folder, "output": f"{folder}/output", "checkpoints": checkpoints, **settings}
    )
    fits._numbers = itertools.count(1)
    torch.manual_seed(seed)


def ours():
    return Loader(DATASET, batch_size=8)


class Counting(nn.Module):
    """Under SGD at a rate of 1, its weight counts the steps. It is best at 10."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, x, y):
        return {"loss": -self.weight.sum() if self.training else (self.weight - 10).abs().sum()}


class Odd:
    pass


def saved_weight(name):
    [weight] = load_file(FOLDER / name / "output/model.safetensors").values()
    return weight


def went_back(name, fit):
    new_try(name)
    fit(net := Counting(), ours(), torch.optim.SGD(net.parameters(), lr=1), best=True)
    return {"weight": saved_weight(name).item(), **rank_status.result["metrics"]}


def failure(fit, *given):
    try:
        fit(*given)
    except AirflowTorchError as error:
        return f"{type(error).__name__}: {error}"


def refused(name, fit):
    new_try(name)
    optimizer = torch.optim.SGD((net := Counting()).parameters(), lr=1)
    optimizer.param_groups[0]["odd"] = Odd()
    return [failure(fit, net, ours(), optimizer), len(list((FOLDER / name).rglob("receipt.json")))]


def full(name, fit):
    new_try(name)
    (net := Counting()).register_buffer("ballast", torch.zeros(1 << 21))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        return failure(fit, net, ours(), torch.optim.SGD(net.parameters(), lr=1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Cities(nn.Embedding):
    def forward(self, x, y):
        return {"loss": super().forward(x).sum()}


def warm(name, fit):
    """At a rate of 0, a training ends with the weights that it began with."""

    def day(folder, dataset, seed, **settings):
        new_try(f"{name}/{folder}", seed, **settings)
        rank_status.has_loaded_start_from, data = False, Loader(dataset, batch_size=2)
        net = Cities(data.features["x"].cardinalities[0], 2)
        initial = net.weight.tolist()
        return failure(fit, net, data, torch.optim.SGD(net.parameters(), lr=0)) or initial

    old, start_from = day("old", YESTERDAY, 0), str(FOLDER / name / "old/output/model.safetensors")
    initial = day("new", GROWN, 1, start_from=start_from)
    found = {"old": old, "initial": initial, "new": saved_weight(f"{name}/new").tolist()}
    day("new", GROWN, 2, start_from=start_from)
    found["retry"] = [rank_status.result["resumed_from"] > 0, rank_status.has_loaded_start_from]
    return found | {"refitted": day("refitted", REFITTED, 1, start_from=start_from)}


def common_scenarios(framework, fit):
    return {f"{one.__name__} {framework}": partial(one, fit=fit) for one in (went_back, refused, full, warm)}


def run_scenarios(scenarios):
    """What each saw goes to seen.json."""
    torch.set_num_threads(1)
    seen = {}
    for scenario, run in scenarios.items():
        try:
            seen[scenario] = run(scenario)
        except Exception:  # only this scenario's tests should fail
            traceback.print_exc()
    (FOLDER / "seen.json").write_text(json.dumps(seen))
