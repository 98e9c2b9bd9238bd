"""Short trainings that show whether a host's GPUs work. Each rank runs this, and is given a folder."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.elastic.multiprocessing.errors import record

from airflow_torch import training
from airflow_torch.cli.doctor_gpus import REPORT_NAME
from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.wrapping import unwrap
from airflow_torch.loading.devices import Batch
from airflow_torch.settings import environment
from airflow_torch.training.distributed import DistributedContext

_ROWS = 2000


def write_rows(folder: Path) -> None:
    x = np.random.default_rng(0).normal(size=(_ROWS, 8)).astype(np.float32)
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(pa.array(x.ravel()), 8), "y": x[:, 0] - x[:, 1]})
    pq.write_table(table, folder / "rows.parquet")


def check_collectives(folder: Path) -> str:
    with _start(folder, "collectives") as run:
        dist.all_reduce(total := torch.full((1 << 22,), run.rank + 1.0, device=run.device))
        _expect(bool((total == sum(range(run.world_size + 1))).all()), "A sum over the ranks is wrong.")
        backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
        return f"{backends[run.device.type]} adds up across the ranks"


def check_resume(folder: Path) -> str:
    def train(name: str, until: int) -> tuple[int | None, dict[str, torch.Tensor]]:
        with _start(folder, name) as run:
            rows, model = run.loader(global_batch_size=96), run.wrap(_model().bfloat16())
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
            resumed_from = run.resume(model=model, optimizer=optimizer, rows=rows)
            for batch in islice(_epochs(rows), until - run.global_step):
                run.backward(_loss(model, batch))
                run.step(optimizer)
                run.checkpoint(every=13)
            return resumed_from, model.state_dict()

    _, expected = train("unbroken", 25)
    train("broken", 15)
    step, weights = train("broken", 25)
    _expect(step == 13, f"The training went on from step {step}, and its checkpoint was of step 13.")
    _expect(all(torch.equal(weights[name], expected[name]) for name in expected), "A resume changed weights.")
    return "a training in bf16 resumes bit for bit"


def check_fsdp_from_meta(folder: Path) -> str:
    with _start(folder, "fsdp", "fsdp") as run:
        with torch.device("meta"):
            model = _model()
        rows, model = run.loader(global_batch_size=96), run.wrap(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
        before = run.evaluate(rows, lambda batch: _loss(model, batch))
        for batch in rows:
            run.backward(_loss(model, batch))
            run.step(optimizer, clip_grad_norm=1.0)
        after = run.evaluate(rows, lambda batch: _loss(model, batch))
        _expect(after < before / 2, f"Under FSDP the loss went from {before:.3g} to {after:.3g}.")
        expected = {name: one.full_tensor() for name, one in unwrap(model).state_dict().items()}
        uri = run.save_model(model)
        dist.barrier()
        training.load_model(whole := _model(), uri)
        is_same = all(torch.equal(one, expected[name].cpu()) for name, one in whole.state_dict().items())
        _expect(is_same, "The saved model is not the trained one.")
    return "FSDP trains and saves a model that was built on the meta device"


@contextmanager
def refusing_waits(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_steps(
    folder: Path,
    strategy: str = "ddp",
    guard: Callable[[torch.device], AbstractContextManager[None]] = refusing_waits,
    steps: int = 40,
) -> str:
    with _start(folder, f"steps-{strategy}", strategy) as run:
        rows, model = run.loader(global_batch_size=_ROWS // 12), run.wrap(_model())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        run.resume(model=model, optimizer=optimizer, rows=rows)
        batches = _epochs(rows)

        def train(count: int) -> None:
            for batch in islice(batches, count):
                run.backward(loss := _loss(model, batch))
                run.step(optimizer, clip_grad_norm=1.0)
                run.log(loss=loss)
                run.checkpoint(every=timedelta(hours=1))

        train(2 * len(rows) + 10)  # torch waits as it loads kernels and takes memory
        with guard(run.device):
            train(steps // 2)
            time.sleep(2)  # so that the progress line and the metrics fall due
            train(steps // 2)
    return "no call in a step waits for the GPU" if run.device.type == "cuda" else "steps run on the CPU"


def _start(folder: Path, name: str, strategy: str = "ddp") -> training.Run:
    os.environ[environment.DATASET] = str(folder / "rows.parquet")
    os.environ[environment.OUTPUT] = str(folder / name)
    os.environ[environment.CHECKPOINTS] = str(folder / name / "checkpoints")
    return training.start(strategy=strategy)


def _model() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))


def _loss(model: nn.Module, batch: Batch) -> torch.Tensor:
    with torch.autocast(batch["x"].device.type, torch.bfloat16):
        return nn.functional.mse_loss(model(batch["x"]).squeeze(1), batch["y"])


def _epochs(rows: training.Loader) -> Iterator[Batch]:
    while True:
        yield from rows


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ConfigurationError(otherwise)


@record  # torchrun's last lines then show the error
def main(folder: Path) -> None:
    context = DistributedContext(None, supervised=False)  # one group for all, as NCCL is slow to start
    context.from_rank_zero(lambda: write_rows(folder))
    for check in (check_collectives, check_resume, check_fsdp_from_meta, check_steps):
        passed = check(folder)
        if context.rank == 0:
            with (folder / REPORT_NAME).open("a") as report:
                print(passed, file=report)
    context.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
