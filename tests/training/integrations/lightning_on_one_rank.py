"""Lightning's scenarios on one rank, all in one process."""

import itertools
import json
import shutil
from contextlib import redirect_stdout, suppress
from functools import partial
from io import StringIO
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics
from lightning.pytorch.tuner import Tuner
from on_one_rank import (
    DATASET,
    FOLDER,
    REFITTED,
    YESTERDAY,
    Cities,
    CrashError,
    Odd,
    common_scenarios,
    failure,
    new_try,
    ours,
    run_scenarios,
)
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

from airflow_torch.rank.status import rank_status
from airflow_torch.training import Loader, lightning


class Model(pl.LightningModule):
    def __init__(self, data, crash_at=None, *, estimates=False):
        super().__init__()
        self.line, self.lr = nn.Linear(3, 1).double(), 0.01
        self.data, self.crash_at, self.estimates = data, crash_at, estimates
        self.rows, self.validated, self.first_biases = [], [], []

    def train_dataloader(self):
        return self.data()

    def on_train_start(self):
        self.first_biases.append(self.line.bias.item())

    def training_step(self, batch):
        if self.global_step == self.crash_at:
            raise CrashError
        self.rows.append(batch["id"].tolist())
        return self.line(batch["x"]).square().mean()

    def on_validation_epoch_start(self):
        self.validated.append(0)

    def validation_step(self, batch):
        self.validated[-1] += len(batch["id"])

    def configure_optimizers(self):
        if self.estimates:
            assert self.trainer.estimated_stepping_batches == 30
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def new_trainer(**settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    own = {"callbacks": [lightning.AirflowCallback(every=5)], "enable_checkpointing": False}
    return pl.Trainer(
        accelerator="cpu", default_root_dir=FOLDER, **{"max_epochs": 3, **quiet, **own, **settings}
    )


def wrapped(**options):
    return DataLoader(ours(), batch_size=None, **options)


def peeked(**options):
    next(iter(batches := wrapped(**options)))
    return batches


def table():
    [columns] = Loader(DATASET, batch_size=80, shuffle=False)
    return [{name: column[row] for name, column in columns.items()} for row in range(80)]


def ordinary(**options):
    return DataLoader(table(), batch_size=8, **options)


class GlobalRngSampler(Sampler):
    def __len__(self):
        return 80

    def __iter__(self):
        return iter(torch.randperm(80).tolist())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(table())


def resumed(name, data, estimates=False, **settings):
    """A crash at step 17, and a retry from step 15 under another seed."""
    models = [Model(data, 17, estimates=estimates), Model(data, estimates=estimates)]
    with redirect_stdout(StringIO()) as log:
        for seed, model in enumerate(models):
            new_try(name, seed)
            with suppress(CrashError):
                new_trainer(**settings).fit(model)
    return {"first": models[0].rows, "second": models[1].rows, "log": log.getvalue()}


def limited(name):
    new_try(name)
    new_trainer(limit_train_batches=7).fit(model := Model(wrapped), val_dataloaders=wrapped())
    return {"rows": model.rows, "validated": model.validated}


def started(name):
    save_file(
        {"line.weight": torch.ones(1, 3), "line.bias": torch.tensor([5.0])}, FOLDER / "first.safetensors"
    )
    new_try(name, start_from=str(FOLDER / "first.safetensors"))
    tuned, fold, trainer = Model(ours), Model(ours), new_trainer(max_epochs=1)
    Tuner(trainer).lr_find(tuned, num_training=2, update_attr=False)
    trainer.fit(tuned)
    for _ in range(2):
        new_trainer(max_epochs=1).fit(fold)
    return [tuned.first_biases[-1], *fold.first_biases]


class Scored(Model):
    def validation_step(self, batch):
        self.log("score", [1.0, 3.0, 2.0][self.current_epoch], batch_size=1)


def best(name, fate):
    """The first epoch is the best. Each try's ModelCheckpoint has another folder."""
    folders = [FOLDER / name / f"try-{number}" for number in range(4)]
    with redirect_stdout(StringIO()) as log:
        for (folder, following), crash_at in zip(itertools.pairwise(folders), (17, 27, None), strict=True):
            new_try(name)
            model_checkpoint = pl.callbacks.ModelCheckpoint(folder, "{epoch}", monitor="score")
            callbacks = [model_checkpoint, lightning.AirflowCallback(every=5)]
            with suppress(CrashError):
                trainer = new_trainer(callbacks=callbacks, enable_checkpointing=True)
                trainer.fit(Scored(ours, crash_at), val_dataloaders=ours())
            if crash_at:
                fate(folder, following)
    file = Path(model_checkpoint.best_model_path)
    return [file.name, file.exists(), "WARNING: ModelCheckpoint" in log.getvalue()]


class Plateau(Model):
    """It never improves, so each epoch but the first halves its rate. Each logs its sums of the ids."""

    def __init__(self, crash_at):
        super().__init__(ours, crash_at)
        self.lr, self.total = 0.1, torchmetrics.SumMetric()

    def training_step(self, batch):
        loss = super().training_step(batch)
        self.total(batch["id"])
        self.log("total", self.total, on_step=False, on_epoch=True)
        self.log("mean", batch["id"].float().mean(), on_step=False, on_epoch=True, batch_size=8)
        return loss

    def validation_step(self, batch):
        self.log("flat", 1.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "flat"}}


def plateau(name, crash_at, every=None, **settings):
    validations = 0
    for model in (Plateau(crash_at), Plateau(None)):
        new_try(name)
        callbacks = [lightning.AirflowCallback(every=every)]
        trainer = new_trainer(max_epochs=4, callbacks=callbacks, num_sanity_val_steps=0, **settings)
        with suppress(CrashError):
            trainer.fit(model, val_dataloaders=ours())
        validations = len(model.validated)
    history = (FOLDER / name / "metrics.jsonl").read_text().splitlines()
    return {
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "resumed": [rank_status.result["resumed_from"], validations],
        "sums": [
            [row["total"], row["mean"]] for line in history if "mean" in (row := json.loads(line)["metrics"])
        ],
    }


class Sizes(list):
    pass


class Lit(pl.LightningModule):
    def __init__(self, net, optimizer):
        super().__init__()
        self.net, self.optimizer = net, optimizer
        self.save_hyperparameters({"layer": nn.ReLU(), "maker": partial(Odd), "sizes": Sizes([1, 2])})

    def training_step(self, batch):
        return self.net(batch["x"], batch["y"])["loss"]

    def validation_step(self, batch):
        self.log("eval_loss", self.training_step(batch), batch_size=1)

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch), batch_size=1)

    def configure_optimizers(self):
        return self.optimizer


def by_lightning(net, data, optimizer, *, best=False):
    keepers = [pl.callbacks.ModelCheckpoint(monitor="eval_loss")] if best else []
    trainer = new_trainer(callbacks=[*keepers, lightning.AirflowCallback(every=5)], enable_checkpointing=best)
    trainer.fit(Lit(net, optimizer), data, ours() if best else None)
    if best:
        trainer.test(dataloaders=ours(), ckpt_path="best", verbose=False, weights_only=False)


def refitted_in_a_hook(name):
    new_try(name, start_from=str(FOLDER / "warm lightning/old/output/model.safetensors"))
    net = Cities(Loader(YESTERDAY, batch_size=2).features["x"].cardinalities[0], 2)
    model = Lit(net, torch.optim.SGD(net.parameters()))
    model.train_dataloader = lambda: Loader(REFITTED, batch_size=2)
    return failure(new_trainer().fit, model)


reloading = {"reload_dataloaders_every_n_epochs": 1}
scenarios = {
    "estimating": partial(resumed, data=ours, estimates=True),
    "peeked": partial(resumed, data=peeked),
    "peeked in workers": partial(resumed, data=partial(peeked, num_workers=2, persistent_workers=True)),
    "reloaded": partial(resumed, data=wrapped, **reloading),
    "reloaded in workers": partial(resumed, data=partial(wrapped, num_workers=1), **reloading),
    "shuffled": partial(resumed, data=partial(ordinary, shuffle=True)),
    "shuffled in workers": partial(resumed, data=partial(ordinary, shuffle=True, num_workers=1)),
    "own sampler": partial(resumed, data=partial(ordinary, sampler=GlobalRngSampler())),
    "stream": partial(resumed, data=partial(DataLoader, Stream(), batch_size=8)),
    "limited": limited,
    "started": started,
    "best left": partial(best, fate=lambda old, new: None),
    "best moved": partial(best, fate=Path.rename),
    "best lost": partial(best, fate=lambda old, new: shutil.rmtree(old)),
    "plateau": partial(plateau, crash_at=15),
    "plateau late": partial(plateau, crash_at=18, every=5),
    "plateau at a validation": partial(plateau, crash_at=18, every=5, val_check_interval=5),
    **common_scenarios("lightning", by_lightning),
    "refitted in a hook": refitted_in_a_hook,
}
run_scenarios(scenarios)
