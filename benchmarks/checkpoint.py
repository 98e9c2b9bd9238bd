"""A checkpoint's stall, time to a commit and time to resume, beside torch.distributed.checkpoint's own.

`python -m benchmarks.checkpoint [--gigabytes 2] [--rounds 5] [--stores disk minio] [--strategies fsdp ddp]`
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from airflow_torch import training
from airflow_torch.storage.location import Location
from benchmarks.turns import interleaved
from tests.support.stores import minio

RANKS, WIDTH = 2, 2048


def timed(*calls: Callable[[], Any]) -> list[float]:
    """Seconds from the start to the end of each, on the slowest rank."""
    os.sync()  # or one contestant would pay for the other's writes
    dist.barrier()
    began, ends = time.perf_counter(), []
    for call in calls:
        call()
        ends.append(time.perf_counter() - began)
    dist.all_reduce(slowest := torch.tensor(ends), dist.ReduceOp.MAX)
    return slowest.tolist()


def layers(gigabytes: float) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(WIDTH, WIDTH) for _ in range(max(1, round(gigabytes * 1e9 / 4 / WIDTH**2))))
    )


def train_a_step(run: training.Run, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    run.backward(model(torch.ones(1, WIDTH)).sum())
    run.step(optimizer)


class Contest:
    """The weights are a third of the state, and Adam's the rest."""

    def __init__(self, folder: str, strategy: str, gigabytes: float) -> None:
        self.folder, self.strategy, self.gigabytes = Location.parse(folder), strategy, gigabytes
        self.theirs = self.folder / "dcp"
        self.group = dist.new_group(backend="gloo")
        self.stager = DefaultStager(StagingOptions(False, False, False, False))  # it reuses its buffers too
        os.environ["AIRFLOW_TORCH_CHECKPOINTS"] = (self.folder / "ours").uri

    def build(self, run: training.Run) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = run.wrap(layers(self.gigabytes / 3))
        return model, torch.optim.AdamW(model.parameters())

    def saves(self, rounds: int) -> list[Any]:
        with training.start(strategy=self.strategy) as run:
            model, optimizer = self.build(run)
            run.resume(model=model, optimizer=optimizer)
            train_a_step(run, model, optimizer)

            def ours() -> list[float]:
                self.remove(self.folder / "ours")
                return timed(run.checkpoint, run._checkpoints.manager.wait)

            def theirs() -> list[float]:
                self.remove(self.theirs)
                pending = []
                return timed(
                    lambda: pending.append(self.dcp_save(model, optimizer)), lambda: pending[0].result()
                )

            ours(), theirs()  # each makes its buffers
            return interleaved(rounds, ours, theirs)

    def dcp_save(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Any:
        uri = self.theirs.uri
        writer = dcp.FileSystemWriter(uri) if self.folder.is_local else FsspecWriter(uri, sync_files=False)
        state = dict(zip(("model", "optimizer"), get_state_dict(model.module, optimizer), strict=True))
        return dcp.async_save(
            state, storage_writer=writer, process_group=self.group, async_stager=self.stager
        )

    def resumes(self, rounds: int) -> list[Any]:
        """Into a new model and a new optimizer, as after a restart."""

        def resume(load: Callable[..., Any]) -> float:
            with training.start(strategy=self.strategy) as run:
                model, optimizer = self.build(run)
                [seconds] = timed(lambda: load(run, model, optimizer))
                assert len(optimizer.state) == len(list(model.parameters()))
                return seconds

        def ours(run: training.Run, model: nn.Module, optimizer: Any) -> None:
            assert run.resume(model=model, optimizer=optimizer) == 1

        def theirs(run: training.Run, model: nn.Module, optimizer: Any) -> None:
            weights, state = get_state_dict(model.module, optimizer)
            reader = dcp.FileSystemReader if self.folder.is_local else FsspecReader
            dcp.load({"model": weights, "optimizer": state}, storage_reader=reader(self.theirs.uri))
            set_state_dict(model.module, optimizer, model_state_dict=weights, optim_state_dict=state)

        return interleaved(rounds, lambda: resume(ours), lambda: resume(theirs))

    def lora(self) -> list[int]:
        """The bytes that the first checkpoint adds, and the second: adapters of rank 8 on a frozen base."""
        os.environ["AIRFLOW_TORCH_CHECKPOINTS"] = (folder := self.folder / "lora").uri
        with training.start(strategy=self.strategy) as run:
            base = layers(self.gigabytes / 3).requires_grad_(False)
            model = run.wrap(nn.Sequential(*map(Adapted, base)))
            optimizer = torch.optim.AdamW(one for one in model.parameters() if one.requires_grad)
            run.resume(model=model, optimizer=optimizer)
            sizes = []
            for _ in range(2):
                train_a_step(run, model, optimizer)
                timed(run.checkpoint, run._checkpoints.manager.wait)
                sizes.append(sum(file.size for file in folder.files()))
            return [sizes[0], sizes[1] - sizes[0]]

    def remove(self, folder: Location) -> None:
        if dist.get_rank() == 0:
            folder.remove()


class Adapted(nn.Module):
    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 8, False), nn.Linear(8, WIDTH, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def on_a_rank(folder: str, strategy: str, gigabytes: str, rounds: str, result: str) -> None:
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    contest = Contest(folder, strategy, float(gigabytes))
    saves = contest.saves(int(rounds))
    contest.stager.close()
    resumes = contest.resumes(int(rounds))
    figures = {"ours": [*saves[0], resumes[0]], "dcp": [*saves[1], resumes[1]], "lora": contest.lora()}
    contest.remove(contest.folder)
    Path(result).write_text(json.dumps(figures))
    dist.destroy_process_group()


def measure(store: str, strategy: str, gigabytes: float, rounds: int) -> dict[str, Any]:
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder, env = (
            f"{work}/state",
            {"AIRFLOW_TORCH_OUTPUT": f"{work}/output", "AWS_EC2_METADATA_DISABLED": "true"},
        )
        if store == "minio":
            server = stack.enter_context(minio(work / "minio"))
            folder = f"{server.uri}/state"
            env |= {f"FSSPEC_S3_{name.upper()}": value for name, value in server.options.items()}
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["-m", __spec__.name, folder, strategy, str(gigabytes), str(rounds), f"{work}/result"]
        subprocess.run(command, env=os.environ | env, stdout=subprocess.DEVNULL, check=True)
        return json.loads((work / "result").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--stores", nargs="+", choices=["disk", "minio"], default=["disk", "minio"])
    parser.add_argument("--strategies", nargs="+", choices=["fsdp", "ddp"], default=["fsdp", "ddp"])
    options = parser.parse_args()
    for store in options.stores:
        for strategy in options.strategies:
            figures = measure(store, strategy, options.gigabytes, options.rounds)
            for name, ours, theirs in zip(
                ("stall", "commit", "resume"), figures["ours"], figures["dcp"], strict=True
            ):
                print(
                    f"{store} {strategy} {name}: {ours:.3f} s, DCP {theirs:.3f} s, {ours / theirs:.2f}x",
                    flush=True,
                )
            first, later = figures["lora"]
            print(
                f"{store} {strategy} LoRA: {first / 1e6:,.0f} MB, then {later / first:.1%} of that",
                flush=True,
            )


if __name__ == "__main__":
    on_a_rank(*sys.argv[1:]) if "RANK" in os.environ else main()
