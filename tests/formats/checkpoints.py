"""Trainings that save in ./<folder>/<kind>, or resume from there: DDP on two ranks, Lightning, the Trainer.

`python -m tests.formats.checkpoints tests/formats/vN` writes their samples, once that folder has its dataset.
Paths are relative, since the frameworks store them.
"""

import argparse
import collections
import datetime
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from airflow_torch import training
from airflow_torch.training import fits
from tests.formats.order import version_1_order

DATASET = "arrow"  # 40 rows
SAVED_STEP, LAST_STEP = 7, 15
FROZEN_SIZE = 1 << 14  # of the sample frozen/, which is two steps of tests/scripts/adapters.py with keep=1


def with_ddp(last_step):
    with training.start(seed=0) as run:
        rows = run.loader(dataset=DATASET, batch_size=4)
        model = run.wrap(nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 2)))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 10])
        noise, own = torch.Generator().manual_seed(1), np.random.RandomState(2)
        plain = {
            "sum": np.float64(0),
            "counts": np.zeros(2, np.int64),
            "recent": collections.deque(maxlen=3),
            "by_label": collections.defaultdict(list),
            "seen": set(),
            "generator": np.random.default_rng(3),
            "legacy": own.get_state(),
            "others": [datetime.date(2026, 1, 1), Path("a/b"), np.array(["x"]), np.bool_(True), b"\xff"],
        }
        run.resume(model=model, optimizer=optimizer, schedule=schedule, rows=rows, noise=noise, plain=plain)
        own.set_state(plain["legacy"])
        while run.global_step < last_step:
            for batch in rows:
                plain["sum"] += plain["generator"].random() + own.rand()
                plain["counts"] += np.bincount(batch["y"], minlength=2)
                plain["recent"].append(run.global_step)
                plain["by_label"][int(batch["y"][0])].append(run.global_step)
                plain["seen"].add(int(batch["id"][0]))
                plain["legacy"] = own.get_state()
                sizes = sum(plain["recent"]) + len(plain["by_label"][0]) + len(plain["seen"])
                shift = (plain["sum"] + plain["counts"][0] + sizes) / 100 + torch.rand((), generator=noise)
                run.backward(nn.functional.cross_entropy(model(batch["x"] + shift), batch["y"]))
                run.step(optimizer)
                schedule.step()
                run.checkpoint(every=SAVED_STEP, keep=1)
                if run.global_step == last_step:
                    break
        run.save_model(model)


def with_lightning(last_step):
    import lightning.pytorch as pl

    from airflow_torch.training.lightning import AirflowCallback

    class Model(pl.LightningModule):
        def __init__(self, options, activation):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(1, 4), activation(), nn.Dropout(0.2), nn.Linear(4, 2))

        def training_step(self, batch):
            self.log("flat", 1.0)
            return nn.functional.cross_entropy(self.net(batch["x"]), batch["y"])

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.options.rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    torch.manual_seed(0)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [AirflowCallback(every=SAVED_STEP, keep=1)]
    trainer = pl.Trainer(max_steps=last_step, enable_checkpointing=False, callbacks=callbacks, **quiet)
    trainer.fit(Model(argparse.Namespace(rate=0.01), nn.Tanh), training.Loader(DATASET, batch_size=8))


def with_trainer(last_step):
    import transformers

    from airflow_torch.training.huggingface import AirflowCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2), nn.Linear(4, 2))

        def forward(self, x, y):
            return {"loss": nn.functional.cross_entropy(self.net(x), y)}

    torch.manual_seed(0)
    settings = {"learning_rate": 0.01, "lr_scheduler_type": "constant", "save_strategy": "no"}
    args = transformers.TrainingArguments(
        "output", max_steps=last_step, use_cpu=True, label_names=["y"], disable_tqdm=True, **settings
    )
    callbacks, rows = [AirflowCallback(every=SAVED_STEP, keep=1)], training.Loader(DATASET, batch_size=8)
    transformers.Trainer(Model(), args, train_dataset=rows, callbacks=callbacks).train()


KINDS = {"ddp": with_ddp, "lightning": with_lightning, "trainer": with_trainer}


def train(place, kinds, last_step, *folders):
    """Gives the log. `place` holds the dataset."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launcher = torchrun if kinds == "ddp" else []
    command = [sys.executable, *launcher, __file__, kinds, str(last_step), *folders]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        command, cwd=place, env=env, check=True, stdout=subprocess.PIPE, text=True, timeout=600
    )
    return done.stdout


def write_samples(target):
    for kinds in ("ddp", "lightning,trainer"):
        train(target, kinds, SAVED_STEP + 1, "unfinished")
    shutil.rmtree(target / "output")
    for path in target.glob("unfinished/*/*"):
        if path.name != "checkpoints":
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def main(kinds, last_step, *folders):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    for folder, kind in itertools.product(folders, kinds.split(",")):
        os.environ["AIRFLOW_TORCH_OUTPUT"] = f"{folder}/{kind}"
        os.environ["AIRFLOW_TORCH_CHECKPOINTS"] = f"{folder}/{kind}/checkpoints"
        fits._numbers = itertools.count(1)
        with version_1_order(folder, epochs=2):
            KINDS[kind](int(last_step))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[2:] else write_samples(Path(sys.argv[1]))
