"""Many small trainings in one life of the ranks. Arguments: a folder, and a JSON file of their settings.

Each rank leaves what it saw of a training in <folder>/<name>/seen-<rank>.pt.
"""

import json
import math
import os
import signal
import sys
import time
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from airflow_torch import ParameterAveraging, ParameterSharing, training
from airflow_torch.errors import AirflowTorchError
from airflow_torch.rank.status import rank_status
from airflow_torch.training.strategies import fsdp


class Break(Exception):
    pass


class Awkward(nn.Module):
    """Has a frozen, an unused and a tied parameter, one that only rank 0 uses, and a buffer of each kind."""

    def __init__(self, noisy):
        super().__init__()
        self.first, self.last, self.unused = nn.Linear(3, 24), nn.Linear(24, 1), nn.Linear(2, 2)
        self.frozen = nn.Linear(24, 24).requires_grad_(False)
        self.tied = nn.ModuleList([nn.Linear(24, 24), nn.Linear(24, 24)])
        self.tied[1].weight = self.tied[0].weight
        self.block = nn.Sequential(nn.Linear(24, 24))
        self.noise = nn.Sequential(nn.BatchNorm1d(24), nn.Dropout(0.2)) if noisy else nn.Identity()
        self.rare = nn.Parameter(torch.zeros(1)) if noisy else None
        self.register_buffer("constant", torch.tensor([0.1, -torch.inf]))

    def forward(self, x):
        hidden = self.noise(self.frozen(self.first(x).tanh()))
        for layer in (*self.tied, self.block):
            hidden = hidden + layer(hidden).tanh()
        offset = self.rare if self.rare is not None and dist.get_rank() == 0 else 0
        return self.last(hidden).squeeze(1) + offset


def chosen(strategy):
    if isinstance(strategy, str):
        return strategy
    return (ParameterAveraging if "averaging_frequency" in strategy else ParameterSharing)(**strategy)


def flat(model):
    """As it is on this rank, where that is the whole model."""
    values = model.state_dict().values()
    is_sharded = any(hasattr(value, "device_mesh") for value in values)
    return None if is_sharded else torch.cat([value.flatten().double() for value in values])


def before_step(run, module, odd):
    if (run.rank, run.global_step) == (1, odd.get("nan_at")):
        module.last.bias.grad.fill_(torch.nan)
    if run.rank == odd.get("slow_rank"):
        time.sleep(0.05)


def break_if_due(run, odd, has_resumed):
    if run.global_step in (odd.get("break_at"), odd.get("kill_at")):
        run.checkpoint()
    if run.global_step == odd.get("break_at"):
        raise Break
    if run.global_step - 2 == odd.get("kill_at") and not has_resumed:
        run._checkpoints.manager.wait()
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)


def train(seen, strategy="ddp", optimizer="Adam", noisy=True, epochs=3, accumulate=1, **odd):
    with training.start(seed=3, strategy=chosen(strategy), collect_stats=odd.get("timeline", False)) as run:
        rows, valid = run.loader("train", global_batch_size=32), run.loader("valid", batch_size=7)
        module = Awkward(noisy).double()
        seen["first"] = {name: value.clone() for name, value in module.state_dict().items()}
        early = torch.optim.SGD(module.parameters())
        model = run.wrap(module, start_powerSGD_iter=2, bucket_cap_mb=0.002)
        optimizer = (
            early if odd.get("early") else getattr(torch.optim, optimizer)(model.parameters(), lr=0.01)
        )
        if odd.get("watch_updates"):
            watch_updates(seen, optimizer, model)
        seen["resumed_from"] = run.resume(model=model, optimizer=optimizer, rows=rows)
        seen |= {"resumed": flat(module), "after_step": {}, "validated": {}}

        def error(batch):
            return (model(batch["x"]) - batch["y"]).square().mean()

        seen["valid_before"] = None if seen["resumed_from"] else run.evaluate(valid, error)
        if odd.get("save_again"):
            run.checkpoint()
        for _ in range(rows.epoch, epochs):
            for index, batch in enumerate(rows, 1):
                module.frozen.requires_grad_(run.global_step >= odd.get("unfreeze_at", math.inf))
                steps = index % accumulate == 0 or index == len(rows)
                with nullcontext() if steps else run.no_sync():
                    run.backward(error(batch))
                if not steps:
                    continue
                before_step(run, module, odd)
                run.step(optimizer, clip_grad_norm=odd.get("clip"))
                seen["after_step"][run.global_step] = flat(module)
                if run.global_step == odd.get("validate_at"):
                    next(iter(valid))
                    seen["validated"]["by hand"] = flat(module)
                if run.global_step == odd.get("evaluate_at"):
                    run.evaluate(valid, error)
                    seen["validated"]["evaluate"] = flat(module)
                break_if_due(run, odd, seen["resumed_from"])
            run.log(valid=run.evaluate(valid, error))
        seen["valid"] = run.evaluate(valid, error)
        seen["optimizer"] = [s["exp_avg"] for s in optimizer.state.values() if odd.get("momenta")]
        if odd.get("watch_updates"):
            run.checkpoint()
        uri = run.save_model(model)
        dist.barrier()
        training.load_model(model, uri)
        assert run.evaluate(valid, error) == seen["valid"]
    seen["stats"] = rank_status.result["stats"]


def stop_between_averages(seen, best):
    """Saves three steps into an epoch: the last weights, or the best checkpoint's."""
    with training.start(strategy="averaging") as run:
        rows, model = run.loader("train", batch_size=8), run.wrap(nn.Linear(3, 1).double())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        run.resume(model=model, optimizer=optimizer, rows=rows)
        for batch in islice(rows, 3):
            run.backward((model(batch["x"]).squeeze(1) - batch["y"]).square().mean())
            run.step(optimizer)
            seen[run.global_step] = model.module.weight.detach().clone()
            run.log(distance=abs(run.global_step - 2))
            run.checkpoint(best="distance")
        if best:
            run.restore_best()
        run.save_model(model)


def unfreeze_a_table(seen, sparse):
    """Only rank 0 looks it up, and the script unscales before the step, as for clipping by hand."""
    with training.start() as run:
        line = nn.Linear(1, 1)
        line.table = nn.Embedding.from_pretrained(torch.zeros(2, 2), sparse=sparse)
        model, scaler = run.wrap(line), torch.amp.GradScaler("cpu", init_scale=4)
        line.table.requires_grad_(True)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for factor in (3, math.inf):
            looked_up = factor * line.table(torch.tensor([0])).sum() if run.rank == 0 else 0
            run.backward(model(torch.ones(1)).sum() + looked_up, scaler=scaler)
            scaler.unscale_(optimizer)
            run.step(optimizer, scaler=scaler)
        seen |= {"table": line.table.weight[:, 0].tolist(), "scale": scaler.get_scale()}


def watch_updates(seen, optimizer, model):
    """Adds up what the optimizer itself does to each weight."""
    sums = seen["updates"] = {name: torch.zeros_like(p) for name, p in model.module.named_parameters()}

    def add(sign):
        for name, parameter in model.module.named_parameters():
            sums[name] += sign * parameter.detach()

    optimizer.register_step_pre_hook(lambda *_: add(-1))
    optimizer.register_step_post_hook(lambda *_: add(1))


def train_each(root, trainings):
    os.environ.pop("AIRFLOW_TORCH_SETTINGS")
    dist.init_process_group("gloo")
    for name, settings in trainings:
        folder, seen = root / name, {}
        os.environ.update(AIRFLOW_TORCH_OUTPUT=str(folder), AIRFLOW_TORCH_CHECKPOINTS=f"{folder}/checkpoints")
        try:
            with suppress(Break):
                special = {"best": stop_between_averages, "sparse": unfreeze_a_table}
                special.get(next(iter(settings)), train)(seen, **settings)
        except AirflowTorchError as error:
            seen["error"] = f"{type(error).__name__}: {error}"
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(seen, folder / f"seen-{dist.get_rank()}.pt")
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    fsdp.BLOCK_PARAMETERS = 500
    if sys.argv[1] == "--kill-at":
        train({}, kill_at=int(sys.argv[2]))
    else:
        train_each(Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text()))
