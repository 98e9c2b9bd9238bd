"""A script that calls Lightning's `fit` twice, and is killed in the second."""

import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from airflow_torch.errors import AirflowTorchError
from tests.cleanup.workspaces import EVERYTHING, Workspace
from tests.support.training import StateStore, Task

SCRIPT = """
    import os
    import lightning.pytorch as pl
    import torch
    from airflow_torch.training.lightning import AirflowCallback

    class Model(pl.LightningModule):
        def __init__(self, fit):
            super().__init__()
            self.fit, self.line = fit, torch.nn.Linear(1, 1)

        def training_step(self, batch):
            if (self.fit, self.global_step) == (2, 24) and not os.path.exists("killed"):
                open("killed", "w").close()
                os.kill(os.getpid(), 9)
            self.log("fit", float(self.fit))
            return self.line(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    for fit, steps in ((1, 15), (2, 30)):
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=1, log_every_n_steps=1, logger=False, enable_checkpointing=False,
            enable_progress_bar=False, callbacks=[AirflowCallback(every=10)],
        )
        trainer.fit(Model(fit), torch.utils.data.DataLoader(torch.ones(steps, 1)))
"""


def logged(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["metrics"]["fit"]) for row in rows]


def on_tensorboard(folder):
    return [(scalar.step, scalar.value) for scalar in EventAccumulator(str(folder)).Reload().Scalars("fit")]


@pytest.mark.slow
def test_each_has_its_history_the_tab_shows_the_last_and_cleanup_knows_both(tmp_path):
    first, second = [(step, 1) for step in range(1, 16)], [(step, 2) for step in range(1, 31)]
    task = Task(tmp_path, SCRIPT.replace('"killed"', repr(str(tmp_path / "killed"))))
    task.arguments.update(tensorboard=True, collect_stats=True)
    task.context["task_state_store"], task.context["ti"].try_number = (store := StateStore()), 1

    with pytest.raises(AirflowTorchError, match="SIGKILL"):
        task.run()
    [run] = tmp_path.glob("workspace/runs/*/*/*/1")
    after_the_kill = logged(run / "fit-2")
    task.context["ti"].try_number = 2
    result = task.run()

    assert after_the_kill[:20] == second[:20]
    assert (Path(result["uri"]), result["resumed_from"]) == (run, 20)
    assert logged(run) == on_tensorboard(run / "tensorboard") == first
    assert logged(run / "fit-2") == on_tensorboard(run / "tensorboard/fit-2") == second
    [report] = store.values()
    [curve] = report["curves"]
    assert list(zip(report["axes"][curve["axis"]], curve["mean"], strict=True)) == second

    workspace = Workspace(tmp_path / "workspace", tmp_path)
    workspace.clean(**EVERYTHING)
    assert not workspace.files()
