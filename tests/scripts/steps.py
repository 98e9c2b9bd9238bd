"""What must work in a step, on any device. Arguments: a folder with rows.parquet, and a backend to compile.

Each rank leaves what it saw in <folder>/seen-<rank>.json.
"""

import gc
import json
import os
import signal
import sys
import time
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from airflow_torch import training
from airflow_torch.errors import NonFiniteLossError
from airflow_torch.training.host_copy import HostCopy

STRATEGIES = ["ddp", "averaging", "sharing", "powersgd", "fsdp", "hsdp"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 1))
        self.register_buffer("constant", torch.tensor([0.1, -torch.inf]))

    def forward(self, x):
        return self.layers(x).squeeze(1)


def whole(tensors):
    parts = (one.full_tensor() if hasattr(one, "device_mesh") else one for one in tensors)
    return torch.cat([part.detach().flatten().double() for part in parts]).tolist()


def compiled(strategy, backend, *, compiles_first):
    """With bf16 autocast and a fused optimizer. An epoch has six full batches and a short one."""
    graphs, counts = [], []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    with training.start(strategy=strategy) as run:
        rows = run.loader(global_batch_size=304)
        module = model = Net()
        if compiles_first:
            model.compile(backend=counting)
        model = run.wrap(model, start_powerSGD_iter=2)
        if not compiles_first:
            model = torch.compile(model, backend=counting)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        sizes = nn.utils.get_total_norm(module.parameters())  # a DTensor, if they are sharded
        assert HostCopy([sizes]).numbers() == [sizes.item()]
        for batch in (batch for _ in range(2) for batch in rows):
            with torch.autocast(run.device.type, torch.bfloat16):
                loss = nn.functional.mse_loss(model(batch["x"]), batch["y"])
            run.backward(loss)
            run.step(optimizer, clip_grad_norm=1.0)
            run.log(loss=loss)
            counts.append(len(graphs))
        weights, buffers = whole(module.parameters()), whole(module.buffers())
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            fit = torch.corrcoef(torch.stack([model(batch["x"]), batch["y"]]))[0, 1].item()
        return {"graphs": counts, "fit": fit, "weights": weights, "buffers": buffers}


def embedded(strategy, *, sparse):
    """Each rank looks one row up twice, and every step is clipped."""
    with training.start(strategy=strategy) as run:
        module = nn.Sequential(nn.Linear(1, 1), nn.Embedding(6, 1, sparse=sparse), nn.Linear(1, 1))
        module.forward = lambda ids: module[2](module[1](ids) + module[0](ids[:, None].float()))
        group = dist.new_group(backend="gloo") if strategy == "ddp" else None  # NCCL takes no sparse tensor
        model = run.wrap(module, start_powerSGD_iter=2, process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for step in range(5):
            ids = torch.tensor([run.rank, run.rank, step], device=run.device)
            run.backward((model(ids) - 9).square().mean())
            run.step(optimizer, clip_grad_norm=0.5)
        return whole(module.parameters())


def ahead(folder):
    """Rank 1 begins its first step only once rank 0 has ended its own."""
    with training.start() as run:
        deadline = time.monotonic() + 30
        while run.rank and not (folder / "stepped").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        has_seen = (folder / "stepped").exists()
        run.step()
        (folder / "stepped").touch()
    return has_seen


def stopped(folder):
    """The last rank alone is told to stop, in the third of some slow steps."""
    os.environ["AIRFLOW_TORCH_CHECKPOINTS"] = str(folder / "checkpoints")
    try:
        with training.start() as run:
            run.resume(plain={})
            for step in range(1, 20):
                time.sleep(0.21)
                if (run.rank, step) == (run.world_size - 1, 3):
                    signal.raise_signal(signal.SIGTERM)
                run.step()
                run.checkpoint(every=100)
    except SystemExit:
        return run.global_step
    finally:
        del os.environ["AIRFLOW_TORCH_CHECKPOINTS"]


def not_finite():
    """It begins on the last rank, and DDP then spreads it."""
    try:
        with training.start() as run:
            model = run.wrap(nn.Linear(1, 1))
            optimizer = torch.optim.SGD(model.parameters())
            for step in range(1, 200):
                value = torch.nan if (run.rank, step) == (run.world_size - 1, 40) else 1.0
                run.backward(model(torch.full((1,), value, device=run.device)).sum())
                run.step(optimizer)
    except NonFiniteLossError as error:
        return str(error), run.global_step


def is_freed(strategy):
    """As between two folds."""
    with training.start(strategy=strategy) as run:
        model = run.wrap(nn.Linear(2, 2))
        run.backward(model(torch.ones(2, device=run.device)).sum())
    module, model = weakref.ref(model.module), None
    gc.collect()
    return module() is None


def main(folder, backend):
    os.environ.update(AIRFLOW_TORCH_DATASET=str(folder / "rows.parquet"), AIRFLOW_TORCH_OUTPUT=str(folder))
    if torch.cuda.device_count() == 1:  # the ranks share it, which gloo allows and NCCL does not
        os.environ["LOCAL_RANK"] = "0"
    has_own_gpu = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    dist.init_process_group("cpu:gloo,cuda:nccl" if has_own_gpu else "cpu:gloo,cuda:gloo")
    seen = {"ahead": ahead(folder), "stopped": stopped(folder), "not finite": not_finite()}
    seen["freed"] = {name: is_freed(name) for name in STRATEGIES}
    for name in STRATEGIES:
        seen[f"{name} compiled last"] = compiled(name, backend, compiles_first=False)
        seen[f"{name} compiled first"] = compiled(name, backend, compiles_first=True)
        if name not in ("fsdp", "hsdp"):
            seen[f"{name} tables"] = [embedded(name, sparse=sparse) for sparse in (True, False)]
    (folder / f"seen-{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
