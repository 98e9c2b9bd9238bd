"""Under torchrun: `resharding.py FOLDER CASE...`, where a case is SAVED_AS:NOW_AS.

A case with no checkpoint trains, saves at step 3, and goes on. One with a checkpoint resumes and goes on.
Rank 0 stores the whole state as of step 3 and of the end, and each rank lists the files that it has fetched.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

from airflow_torch import training
from airflow_torch.storage.location import Location

SAVED_STEP, LAST_STEP = 3, 5


def build(run, layout):
    # The last layer has fewer rows than there are ranks.
    layers = [nn.Linear(7, 120), nn.Linear(120, 150), nn.Tanh(), nn.Linear(150, 150), nn.Linear(150, 2)]
    model, size = nn.Sequential(*layers), run.world_size
    if layout in ("ddp", "fsdp"):
        model[3].requires_grad_(False)
        return run.wrap(model)
    if layout == "hybrid":
        return fully_shard(
            model, mesh=init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("copy", "cut"))
        )
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    if layout == "parallel":
        return parallelize_module(model, init_device_mesh("cpu", (size,)), plan)
    mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("outer", "inner"))
    if layout == "stages":  # as in a pipeline: other weights under the same names
        model[0].weight.data += mesh["outer"].get_local_rank()
        return fully_shard(model, mesh=mesh["inner"])
    return fully_shard(parallelize_module(model, mesh["inner"], plan), mesh=mesh["outer"])


class Average:
    """A class of the script's own, with sharded tensors of a kind that safetensors does not hold."""

    def __init__(self, weight):
        self.state = {"mean": weight.detach().clone()}
        if isinstance(weight, DTensor) and weight.placements == (Shard(0),):
            self.state["spectrum"] = weight.detach().to(torch.cdouble)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def whole(*states):
    return tree_map_only(
        torch.Tensor, lambda t: (t.full_tensor() if isinstance(t, DTensor) else t).clone(), states
    )


def train(layout):
    with training.start(strategy="fsdp" if layout == "fsdp" else "ddp") as run:
        model = build(run, layout)
        module = getattr(model, "module", model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        average, seen = Average(module[0].weight), {}
        resumed = run.resume(model=model, optimizer=optimizer, average=average)
        while True:
            if run.global_step in (SAVED_STEP, LAST_STEP):
                state = module.state_dict(), optimizer.state_dict()["state"], average.state
                seen[run.global_step] = whole(*state)
            if run.global_step == LAST_STEP:
                return resumed, seen
            if run.global_step == SAVED_STEP and not resumed:
                run.checkpoint()
            run.backward(model(torch.randn(4, 7)).square().mean())
            run.step(optimizer)
            weight = module[0].weight
            average.state["mean"] = (average.state["mean"] + weight.detach()) / 2
            # As Adafactor's: one is cut otherwise than the weight, and one is a partial sum.
            optimizer.state[weight] |= {f"sums_{axis}": weight.detach().sum(axis) for axis in (0, 1)}


if __name__ == "__main__":
    folder, fetched, download = Path(sys.argv[1]), [], Location.download
    Location.download = lambda file, target: (fetched.append(file.uri), download(file, target))[1]
    dist.init_process_group("gloo")
    for case in sys.argv[2:]:
        saved_as, now_as = case.split(":")
        os.environ["AIRFLOW_TORCH_OUTPUT"] = str(folder / "output")
        os.environ["AIRFLOW_TORCH_CHECKPOINTS"] = f"local://{folder}/{saved_as}"  # as a remote store
        resumed, seen = train(now_as)
        name = f"{case}-{'resumed' if resumed else 'saved'}-{dist.get_world_size()}-{dist.get_rank()}"
        torch.save(seen, folder / f"{name}.pt")
        (folder / f"{name}.json").write_text(json.dumps(fetched))
        fetched.clear()
    dist.destroy_process_group()
