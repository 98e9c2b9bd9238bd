"""Fails when a release of Lightning or transformers moves a name that is no part of its public API."""

import inspect
from operator import attrgetter

import pytest
import torch

pytestmark = pytest.mark.slow

IN_A_FIT = """
    _checkpoint_connector.resume_start _checkpoint_connector._loaded_checkpoint strategy._checkpoint_io
    fit_loop._data_source.instance fit_loop._can_stop_early fit_loop._restarting fit_loop.restarted_mid_epoch
    fit_loop._combined_loader.flattened fit_loop._combined_loader.reset fit_loop._data_fetcher.fetched
    fit_loop._data_fetcher.length fit_loop._combined_loader_states_to_load
    fit_loop._load_combined_loader_states fit_loop.epoch_loop.advance fit_loop.epoch_loop.on_advance_end
    fit_loop.epoch_loop._batches_that_stepped fit_loop.epoch_loop.restarted_on_train_batch_end
    fit_loop.epoch_loop.restarting fit_loop.epoch_loop.val_loop.restarting
    fit_loop.epoch_loop.batch_progress.is_last_batch fit_loop.epoch_loop.batch_progress.current.processed
"""
IN_A_VALIDATION = "_evaluation_loop._combined_loader.flattened _evaluation_loop._data_fetcher.length"
OF_A_LOGGED_VALUE = """
    value cumulated_batch_size is_tensor has_reset _computed _update_count
    meta.on_epoch meta.is_max_reduction meta.is_min_reduction meta.reduce_fx
"""


def test_lightning(tmp_path):
    import lightning.pytorch as pl

    checked = set()

    def check(target, names):
        attrgetter(*names.split())(target)
        checked.add(names)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.log("sum", batch.sum(), on_step=False, on_epoch=True)
            check(self.trainer, IN_A_FIT)
            check(*self.trainer.fit_loop.epoch_loop._results.values(), OF_A_LOGGED_VALUE)
            return self.line(batch).sum()

        def validation_step(self, batch):
            check(self.trainer, IN_A_VALIDATION)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    data = torch.utils.data.DataLoader(torch.ones(1, 1))
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, logger=False)
    trainer.fit(Model(), data, data)

    assert checked == {IN_A_FIT, IN_A_VALIDATION, OF_A_LOGGED_VALUE}
    assert "weights_only" in inspect.signature(trainer._checkpoint_connector.resume_start).parameters
    assert "self._executor" in inspect.getsource(pl.plugins.AsyncCheckpointIO)


def test_transformers(tmp_path):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from airflow_torch.training.integrations import hf_internals

    class Finder(TrainerCallback):
        def on_init_end(self, *_, **__):
            self.trainer = hf_internals.find_calling_trainer()

    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = Trainer(torch.nn.Linear(1, 1), arguments, callbacks=[finder := Finder()])

    assert finder.trainer is trainer
    assert "input" in hf_internals.model_input_names(trainer)
    for name in (hf_internals.SAVE_CHECKPOINT, hf_internals.LOAD_BEST_MODEL, hf_internals.GET_DATALOADER):
        assert f"self.{name}(" in inspect.getsource(Trainer)
