"""Lightning on two ranks. No Trainer is told of them."""

import os
from functools import partial

import lightning.pytorch as pl
import torch
from scenarios import DATASET, IS_FIRST_TRY, Training, run_scenarios
from torch import nn
from torch.utils.data import DataLoader

from airflow_torch.training import Loader
from airflow_torch.training.lightning import AirflowCallback


class Model(pl.LightningModule):
    def __init__(self, training, dropout=0.3):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1)).double()
        self.training = training

    def error(self, batch):
        return (self.net(batch["x"]).squeeze(1) - batch["y"]).square().mean()

    def training_step(self, batch):
        self.training.saw(self.global_step, self.current_epoch, batch["id"])
        self.log("loss", loss := self.error(batch))
        return loss

    def validation_step(self, batch):
        self.log("valid", self.error(batch), sync_dist=True, batch_size=len(batch["id"]))

    def test_step(self, batch):
        self.log("test", self.error(batch), sync_dist=True, batch_size=len(batch["id"]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def ours(batch_size=8):
    return Loader(DATASET, batch_size=batch_size)


def in_workers():
    return DataLoader(ours(), batch_size=None, num_workers=2, persistent_workers=True)


def ordinary():
    [table] = Loader(DATASET, batch_size=101, shuffle=False, rank=0, world_size=1)
    rows = [{name: column[row] for name, column in table.items()} for row in range(100)]
    return DataLoader(rows, batch_size=8, shuffle=True)


def new_trainer(callbacks, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(callbacks=callbacks, **{"max_epochs": 3, **quiet, **settings})


def fit(data, training, every=3, **settings):
    model, valid = Model(training), Loader(DATASET, "valid", batch_size=8, shuffle=False)
    callbacks = [AirflowCallback(every=every, keep=2)] if training.has_callback else []
    trainer = new_trainer(callbacks, enable_checkpointing=False, **settings)
    trainer.fit(model, data(), valid)
    trainer.test(model, valid, verbose=False)
    training.ended(model)


def resume_by_hand():
    """With no callback of ours, from Lightning's own checkpoint of an epoch's last batch."""
    folder = os.environ["CONTROL"]
    saver = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=7, save_top_k=-1)
    new_trainer([saver]).fit(Model(Training("by hand", "unbroken")), ours())
    trainer = new_trainer([], enable_checkpointing=False)
    trainer.fit(Model(Training("by hand", "resumed")), ours(), ckpt_path=f"{folder}/step=7.ckpt")


if IS_FIRST_TRY:
    resume_by_hand()
run_scenarios(
    {
        "damaged": (partial(fit, ours), "crash", 17),
        "stopped": (partial(fit, in_workers, every=100), "SIGTERM", 2),
        "ordinary": (partial(fit, ordinary, every=None), "crash", 17),
        "accumulating": (partial(fit, ours, every=2, accumulate_grad_batches=2, max_steps=11), "crash", 10),
        "one step": (partial(fit, partial(ours, 64), every=None, max_epochs=6), "crash", 5),
        "lost": (partial(fit, ours, max_epochs=2), "crash", 8),
        "killed": (partial(fit, ours), "SIGKILL", 11),
    }
)
