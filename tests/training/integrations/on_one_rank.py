"""Both frameworks in one process: 80 rows, 10 steps an epoch. What each scenario saw goes to seen.json."""

import itertools
import json
import os
import resource
import shutil
import sys
import traceback
from contextlib import redirect_stdout, suppress
from functools import partial
from io import StringIO
from pathlib import Path

import lightning.pytorch as pl
import torch
import torchmetrics
import transformers
from lightning.pytorch.tuner import Tuner
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

from airflow_torch.errors import AirflowTorchError
from airflow_torch.rank.status import rank_status
from airflow_torch.settings import environment
from airflow_torch.training import Loader, fits, huggingface, lightning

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


def ours():
    return Loader(DATASET, batch_size=8)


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


class Stuck(nn.Module):
    """Its loss never improves."""

    def __init__(self, crash_at):
        super().__init__()
        self.line, self.steps, self.crash_at = nn.Linear(3, 1).double(), itertools.count(), crash_at

    def forward(self, x, y):
        if self.training and next(self.steps) == self.crash_at:
            raise CrashError
        return {"loss": (self.line(x) * 0).sum().float() + 1}


def patient(name):
    """The steps at which an unbroken run and a retry stop."""
    ends = []
    for folder, crash_at in (("unbroken", None), (name, 17), (name, None)):
        new_try(folder)
        args = transformers.TrainingArguments(
            str(FOLDER / "output"),
            use_cpu=True,
            label_names=["y"],
            disable_tqdm=True,
            eval_strategy="steps",
            eval_steps=5,
            metric_for_best_model="loss",
        )
        callbacks = [huggingface.AirflowCallback(every=5), transformers.EarlyStoppingCallback(3)]
        trainer = transformers.Trainer(Stuck(crash_at), args, None, ours(), ours(), callbacks=callbacks)
        with suppress(CrashError):
            ends.append(trainer.train().global_step)
    return ends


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


class Counting(nn.Module):
    """Under SGD at a rate of 1, its weight counts the steps. It is best at 10."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))

    def forward(self, x, y):
        return {"loss": -self.weight.sum() if self.training else (self.weight - 10).abs().sum()}


class Odd:
    pass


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


def by_trainer(net, data, optimizer, *, best=False):
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    args = transformers.TrainingArguments(
        str(FOLDER / "output"),
        use_cpu=True,
        label_names=["y"],
        disable_tqdm=True,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        **settings if best else {},
    )
    given = {"callbacks": [huggingface.AirflowCallback(every=5)], "optimizers": (optimizer, None)}
    transformers.Trainer(net, args, None, data, ours(), **given).train()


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
    "patient": patient,
    "best left": partial(best, fate=lambda old, new: None),
    "best moved": partial(best, fate=Path.rename),
    "best lost": partial(best, fate=lambda old, new: shutil.rmtree(old)),
    "plateau": partial(plateau, crash_at=15),
    "plateau late": partial(plateau, crash_at=18, every=5),
    "plateau at a validation": partial(plateau, crash_at=18, every=5, val_check_interval=5),
    **{
        f"{scenario.__name__} {framework}": partial(scenario, fit=fit)
        for scenario in (went_back, refused, full, warm)
        for framework, fit in (("lightning", by_lightning), ("trainer", by_trainer))
    },
    "refitted in a hook": refitted_in_a_hook,
}
torch.set_num_threads(1)
seen = {}
for scenario, run in scenarios.items():
    try:
        seen[scenario] = run(scenario)
    except Exception:  # only this scenario's tests should fail
        traceback.print_exc()
(FOLDER / "seen.json").write_text(json.dumps(seen))
