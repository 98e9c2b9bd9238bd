"""Every private name of Lightning that we touch. Its test fails when one of them moves.

Lightning lets no callback start a resume, move a loader, or save at the one place from which its loop can
go on exactly: after a batch and its hooks, and before the validation and the `ReduceLROnPlateau` that may
follow. Its own resume leaves those two out, and forgets the metrics of the epoch so far.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torchmetrics import Metric

from airflow_torch.rank.torch_internals import tree_map_only


class LoopData:
    """The loaders of one of Lightning's loops, and the fetcher that reads them."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self.loaders: list[Any] = loop._combined_loader.flattened
        self.fetcher = loop._data_fetcher

    def stop_workers(self) -> None:
        self._loop._combined_loader.reset()

    def load_pending_states(self) -> None:
        """`estimated_stepping_batches` sets the data up before the checkpoint has been read."""
        if self._loop._combined_loader_states_to_load:
            self.stop_workers()
            self._loop._load_combined_loader_states()
            iter(self.fetcher)


def evaluation_data(trainer: Any) -> LoopData:
    return LoopData(trainer._evaluation_loop)


def train_fetcher(trainer: Any) -> Any:
    return trainer.fit_loop._data_fetcher


def loaders_given_to_fit(trainer: Any) -> Any:
    return trainer.fit_loop._data_source.instance


def is_stopping_early(trainer: Any) -> bool:
    return trainer.should_stop and trainer.fit_loop._can_stop_early


def wait_for_checkpoint_io(trainer: Any) -> None:
    """With AsyncCheckpointIO a saved file is yet to be written. Its one thread works in order."""
    if writer := getattr(trainer.strategy._checkpoint_io, "_executor", None):
        writer.submit(int).result()


def resume_from(trainer: Any, file: Path, load: Callable[[Callable[[], Any]], object]) -> None:
    """`fit` has chosen its checkpoint before the first hook, but has yet to load it.

    :param load: is given the function that reads the file into the Trainer
    """
    connector = trainer._checkpoint_connector

    def read() -> Any:
        connector.resume_start(str(file), weights_only=True)
        return connector._loaded_checkpoint

    def load_ours(*_: Any, **__: Any) -> None:
        del connector.resume_start
        load(read)

    connector.resume_start = load_ours


def after_each_batch(trainer: Any, action: Callable[[], None]) -> Callable[[], None]:
    """No hook of a callback comes so late. Returns a function that undoes it."""
    loop = trainer.fit_loop.epoch_loop
    original = loop.on_advance_end

    def on_advance_end(*given: Any) -> None:
        action()
        original(*given)

    loop.on_advance_end = on_advance_end
    return lambda: vars(loop).pop("on_advance_end", None)


def finish_saved_step(trainer: Any, first: Callable[[], None]) -> None:
    """The resumed loop's first turn calls `first` and takes no batch, so the rest of that step comes next."""
    fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def advance(*given: Any) -> None:
        del loop.advance
        first()
        if not fit_loop.restarted_mid_epoch:
            loop.advance(*given)
            return
        fit_loop._restarting = loop.val_loop.restarting = False
        if loop.restarted_on_train_batch_end:
            loop._batches_that_stepped -= 1  # the resume has counted it, and the rest of the step will

    loop.advance = advance


class EpochMetrics:
    """What `self.log(on_epoch=True)` and the module's torchmetrics have added up on this rank."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        self._pending_sums: dict[str, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def capture(self) -> dict[str, Any]:
        sums = {
            key: (result.value.detach(), getattr(result, "cumulated_batch_size", None))
            for key, result in self._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        states = {name: (one.metric_state, one.update_count) for name, one in self._metrics().items()}
        return {"sums": self._pending_sums | sums, "states": states}

    def restore(self, saved: Mapping[str, Any], latest: Mapping[str, float | None]) -> None:
        """`latest` is each metric's last value, which a scheduler or a callback may watch."""
        device = self._trainer.strategy.root_device
        for name, value in latest.items():
            self._trainer.callback_metrics[name] = torch.tensor(torch.nan if value is None else value)
        saved = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), saved)
        self._pending_sums = dict(saved.get("sums", {}))
        for name, metric in self._metrics().items():
            state, metric._update_count = saved.get("states", {}).get(name, ({}, 0))
            for attribute, value in state.items():
                setattr(metric, attribute, value)

    def add_earlier(self) -> None:
        """Lightning makes a metric's sum when it is first logged."""
        for key in self._pending_sums.keys() & self._results.keys():
            (value, rows), result = self._pending_sums.pop(key), self._results[key]
            if result.meta.is_max_reduction or result.meta.is_min_reduction:
                result.value = result.meta.reduce_fx(result.value, value)
            else:
                result.value = result.value + value
            if rows is not None:
                result.cumulated_batch_size = result.cumulated_batch_size + rows
            result._computed = None

    def end_epoch(self) -> None:
        self._pending_sums = {}

    def _metrics(self) -> dict[str, Metric]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: module for name, module in modules if isinstance(module, Metric)}
