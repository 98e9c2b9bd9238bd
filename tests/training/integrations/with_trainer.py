"""The Hugging Face Trainer on two CPU ranks. No Trainer is told of them."""

import os
from functools import partial

import torch
from accelerate import Accelerator
from scenarios import DATASET, IS_FIRST_TRY, run_scenarios
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments, default_data_collator

from airflow_torch.errors import ConfigurationError
from airflow_torch.training import Loader
from airflow_torch.training.huggingface import AirflowCallback


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 1)).double()
        self.on_rows = None

    def forward(self, x, y, id):  # noqa: A002
        if self.training:
            self.on_rows(id)
        guess = self.net(x).squeeze(1)
        return {"loss": (guess - y).square().mean().float(), "guess": guess}


def ours():
    return Loader(DATASET, batch_size=8)


def ordinary():
    [table] = Loader(DATASET, batch_size=101, shuffle=False, rank=0, world_size=1)
    return [{name: column[row] for name, column in table.items()} for row in range(96)]


def of_rows(rows):
    return default_data_collator(rows)


def counted(outputs):
    return {"rows": len(outputs.label_ids), "error": ((outputs.predictions - outputs.label_ids) ** 2).mean()}


def train(data, training, every=3, collator=None, **settings):
    model, dataset = Model(), data()
    usual = {"num_train_epochs": 3, "learning_rate": 0.05, "logging_steps": 1, "eval_strategy": "epoch"}
    args = TrainingArguments(
        f"{os.environ['CONTROL']}/output",
        label_names=["y"],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **usual | settings,
    )
    is_ours = isinstance(dataset, Loader)
    callbacks = [AirflowCallback(every=every, keep=2)] if training.has_callback or is_ours else []
    trainer = Trainer(
        model,
        args,
        collator,
        dataset,
        Loader(DATASET, "valid", batch_size=8, shuffle=False) if is_ours else dataset,
        callbacks=callbacks,
        compute_metrics=counted,
    )
    steps = -(-len(trainer.get_train_dataloader()) // args.gradient_accumulation_steps)
    model.on_rows = lambda ids: training.saw(
        trainer.state.global_step, trainer.state.global_step // steps, ids
    )
    # Without this variable it is as outside the operator, where the callback only takes the Loaders in.
    checkpoints = os.environ["AIRFLOW_TORCH_CHECKPOINTS"]
    os.environ["AIRFLOW_TORCH_CHECKPOINTS"] = checkpoints if training.has_callback else ""
    try:
        trainer.train()
    finally:
        os.environ["AIRFLOW_TORCH_CHECKPOINTS"] = checkpoints
    training.ended(model, evaluation=trainer.evaluate(metric_key_prefix="test"), output_dir=args.output_dir)


def try_wrong_setups():
    args = TrainingArguments(f"{os.environ['CONTROL']}/output", dataloader_pin_memory=False)
    for name, read in {
        "no callback": Trainer(Model(), args, train_dataset=ours()).train,
        "prepare": lambda: list(Accelerator().prepare(DataLoader(ours(), batch_size=None, num_workers=1))),
        "added late": partial(train_with_late_callback, args),
    }.items():
        try:
            read()
        except ConfigurationError as error:
            print(f"{name}: {error}")


def train_with_late_callback(args):
    trainer = Trainer(Model(), args, train_dataset=ordinary())
    trainer.add_callback(AirflowCallback())
    trainer.train()


torch.set_num_threads(1)
if IS_FIRST_TRY:
    try_wrong_setups()
workers = {"dataloader_num_workers": 2, "collator": of_rows}
best = {"save_strategy": "epoch", "load_best_model_at_end": True, "greater_is_better": True}
run_scenarios(
    {
        "damaged": (partial(train, ours), "crash", 17),
        "stopped": (partial(train, ours, every=100, **workers), "SIGTERM", 2),
        "ordinary": (partial(train, ordinary, every=None), "crash", 17),
        "accumulating": (
            partial(train, ours, every=2, gradient_accumulation_steps=2, max_steps=11),
            "crash",
            10,
        ),
        "best": (
            partial(train, ours, metric_for_best_model="error", save_total_limit=1, **best),
            "crash",
            20,
        ),
        "lost": (partial(train, ours, num_train_epochs=2), "crash", 8),
        "killed": (partial(train, ours), "SIGKILL", 11),
    }
)
