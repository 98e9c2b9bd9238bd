"""How long a checkpoint holds training up: ours, DCP's, and the bare copy to pinned memory."""

import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from airflow_torch import training

TENSORS = 150


def finish(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def stalls(folder: Path, size: int, rounds: int) -> dict[str, tuple[float, float]]:
    """The first save's, which takes the buffers, and the median of the later ones.

    Each is what the save adds to the step after it, so a wait that is put off until then counts too.
    """
    with training.start() as run:
        is_gpu = run.device.type == "cuda"
        weights = nn.ParameterList(
            torch.randn(size // TENSORS // 4, device=run.device) for _ in range(TENSORS)
        )
        optimizer = torch.optim.SGD(weights.parameters(), fused=True)
        run.resume(model=weights)

        def step() -> None:
            run.backward(sum(weight.square().mean() for weight in weights))
            run.step(optimizer)
            finish(run.device)

        def measure(save: Callable[[], object], settle: Callable[[], object]) -> tuple[float, float]:
            found = []
            for _ in range(1 + rounds):
                step()
                began = perf_counter()
                step()
                plain, began = perf_counter() - began, perf_counter()
                save()
                step()
                found.append(perf_counter() - began - plain)
                settle()
            return found[0], median(found[1:])

        pinned, uploads = [], []
        stager = DefaultStager(StagingOptions(is_gpu, False, True, is_gpu))

        def copy() -> None:
            pinned[:] = pinned or [torch.empty(weight.shape, pin_memory=is_gpu) for weight in weights]
            for target, weight in zip(pinned, weights, strict=True):
                target.copy_(weight.detach(), non_blocking=True)

        def save_by_dcp() -> None:
            writer = dcp.FileSystemWriter(folder / "dcp", thread_count=4)
            saving = dcp.async_save(weights.state_dict(), storage_writer=writer, async_stager=stager)
            saving.staging_completion.result()
            uploads.append(saving.upload_completion)

        def settle_dcp() -> None:
            uploads.pop().result()
            shutil.rmtree(folder / "dcp")

        found = {"bare copy": measure(copy, lambda: None)}
        pinned.clear()
        found["dcp.async_save"] = measure(save_by_dcp, settle_dcp)
        stager.close()
        found["run.checkpoint"] = measure(lambda: run.checkpoint(keep=1), run._checkpoints.manager.wait)
    return found
