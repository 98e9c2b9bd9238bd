"""The Hugging Face Trainer's scenarios on one rank, all in one process."""

import itertools
from contextlib import suppress

import transformers
from on_one_rank import (
    FOLDER,
    CrashError,
    common_scenarios,
    new_try,
    ours,
    run_scenarios,
)
from torch import nn

from airflow_torch.training import huggingface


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


run_scenarios({"patient": patient, **common_scenarios("trainer", by_trainer)})
