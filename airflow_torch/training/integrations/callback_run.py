"""A run whose loop a framework owns. Both callbacks report to it, and it tells them when to save.

The ranks' losses are averaged alike, even where their batches differ in size. With several nodes and a remote
workspace, each node has only its own files until the next try, so only a retry resumes there, and not
`max_restarts`.
"""

import itertools
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.wrapping import unwrap
from airflow_torch.loading.loader import Loader
from airflow_torch.loading.protocol import BatchInfo
from airflow_torch.metrics.history import metrics_of_step
from airflow_torch.rank.status import rank_status
from airflow_torch.rank.torch_internals import tree_leaves
from airflow_torch.settings.arguments import as_bool, as_int
from airflow_torch.settings.environment import CHECKPOINTS, OUTPUT
from airflow_torch.storage.location import Location
from airflow_torch.training import fits
from airflow_torch.training.checkpoint.framework_store import FrameworkStore
from airflow_torch.training.console import warn
from airflow_torch.training.core import RunCore
from airflow_torch.training.disk_full import explain_disk_full_in_training
from airflow_torch.training.metrics import MAX_METRICS
from airflow_torch.training.model_recording import ModelCode
from airflow_torch.workspace.layout import fit_name

_SAVE_SECONDS = 300


@dataclass(frozen=True)
class CallbackOptions:
    """The arguments of both callbacks."""

    every: int | None
    keep: int
    saves_model: bool
    code: ModelCode

    @classmethod
    def parse(cls, every: object, keep: object, save_model: object, code: ModelCode) -> "CallbackOptions":
        code.check()
        return cls(
            None if every is None else as_int("every", every, minimum=1),
            as_int("keep", keep, minimum=1),
            as_bool("save_model", save_model),
            code,
        )


def start_callback_run(options: CallbackOptions, world_size: int, advice: str) -> "CallbackRun | None":
    """None outside the operator. `world_size` is the framework's, and `advice` says how to set that."""
    if not os.environ.get(CHECKPOINTS):
        return None
    if world_size != (launched := int(os.environ.get("WORLD_SIZE", world_size))):
        raise ConfigurationError(
            f"The task has {launched} ranks, and the Trainer believes in {world_size}, so they would not "
            f"train one model together. {advice}"
        )
    return CallbackRun(options)


class CallbackRun:
    """For one call of `fit` or `train`. Every rank makes the same calls, but for `log` and the data waits."""

    def __init__(self, options: CallbackOptions) -> None:
        self.core = core = RunCore(in_framework=True)
        folder = Location.parse(Path(os.environ[CHECKPOINTS], fit_name(core.fit)))
        self.store = FrameworkStore(folder, core.context)
        self.resumed = self.store.find_newest()
        self.has_saved_model = False
        self._options = options
        self._loaders: list[Loader] = []
        self._metric_names: set[str] = set()
        self._is_due = self._ended_epoch = False
        self._waiting_since: float | None = None
        self._wait_seconds = 0.0
        if self.resumed:
            core.resume(self.resumed.step, self.resumed.metrics, core.context.world_size)
        core.stop_sync.catch_sigterm()
        core.stop_sync.sync()
        core.mark_saved()

    def apply_settings(self, model: nn.Module, device: torch.device) -> None:
        """The operator's `start_from`, `collect_stats` and `strategy`."""
        settings = self.core.environment.settings
        if self.resumed:  # from weights that began as those of start_from
            fits.register_model(model)
            rank_status.has_loaded_start_from |= bool(settings.start_from)
        else:
            self.core.load_start_from(model)
        if self.core.context.rank == 0 and self._options.saves_model:
            self.core.recorder.capture(self._options.code)  # for its warnings, before the training
        self.core.context.timer.use_device(device)
        if settings.collect_stats:
            self.core.record_timeline(device)
        if self.core.context.rank == 0 and settings.strategy and settings.strategy["name"] != "ddp":
            warn("The operator's strategy has no effect here: the framework's own settings decide.")

    def set_training_data(self, *sources: Any) -> None:
        """The first that is a Loader, or a DataLoader of one, has the features of the model."""
        found = (one for source in sources for one in (source, getattr(source, "dataset", None)))
        self._loaders = [one for one in found if isinstance(one, Loader)]
        self.core.environment.training_loader = next(iter(self._loaders), None)

    def resume_order(self) -> None:
        """Before the framework names the epoch. It finds its place there by counting steps."""
        for loader in self._loaders if self.resumed and self.resumed.has_version_1_order else ():
            loader.resume_version_1_order()

    def start_data_wait(self) -> None:
        """The time from the latest of these calls to `end_data_wait` counts as waiting for data."""
        rank_status.progress_count += 1
        self._waiting_since = self.core.context.timer.mark("data")

    def end_data_wait(self) -> None:
        if self._waiting_since is not None:
            self._wait_seconds = time.perf_counter() - self._waiting_since
            self.core.context.timer.add_since("data", self._waiting_since)
        self._waiting_since = None

    def count_batch(self, rows: int, epoch: int, batch: int, batches: int) -> None:
        """A batch of about so many rows on all ranks is done: this one of the epoch's, counted from 1."""
        size = self.core.context.world_size
        tokens = round(rows // size * self._loaders[0].tokens_per_row) if self._loaders else 0
        self.core.progress.count(
            BatchInfo(rows // size, rows, size, epoch, batch, batches, self._wait_seconds, tokens)
        )

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """A script that logs more names than the history holds must not fail for it."""
        if self.core.context.rank == 0:
            numbers, names = _numbers_in(values), self._metric_names
            room = MAX_METRICS - len(names) - len(self.resumed.metrics if self.resumed else ())
            names.update(itertools.islice(numbers.keys() - names, max(0, room)))
            self.core.metrics.record(step, {name: numbers[name] for name in numbers if name in names})

    def after_step(self, step: int, *, ends_epoch: bool) -> bool:
        """Returns whether to save now.

        A resume from an epoch's last step would leave out its validation, so that save waits for the next
        step, unless epochs have only one.
        """
        core, every = self.core, self._options.every
        core.step = step
        core.stop_sync.after_step()
        core.pace.after_step()
        if every is None:
            self._is_due |= self._ended_epoch and core.saved_step < step - 1
            self._is_due |= core.seconds_since_save > _SAVE_SECONDS
        else:
            self._is_due |= step // every > core.saved_step // every
        can_save = self._ended_epoch or not ends_epoch
        self._ended_epoch = ends_epoch
        return can_save and (self._is_due or core.stop_sync.must_stop)

    @contextmanager
    def saving(self, *, via_temporary: bool = False) -> Iterator[None]:
        """Around the framework's save. The ranks meet first, or the save would hide one that hangs."""
        self.core.stop_sync.sync()
        with (
            self.core.context.timer.phase("checkpoint"),
            rank_status.slow_io(),
            explain_disk_full_in_training("a checkpoint", self.store.folder, via_temporary=via_temporary),
        ):
            yield

    def commit(self, step: int, *, best_step: int | None = None) -> None:
        """The framework has saved this step. If the task is being stopped, this ends the rank."""
        core = self.core
        with (
            core.context.timer.phase("checkpoint"),
            explain_disk_full_in_training("a checkpoint", self.store.folder),
        ):
            with rank_status.slow_io():
                core.metrics.flush().result()
            is_old = any(loader.has_version_1_order for loader in self._loaders)
            self.store.commit(step, core.metrics.latest(), has_version_1_order=is_old)
            self.store.prune(step, self._options.keep, best_step)
        if core.context.rank == 0:
            rank_status.send_update("checkpoint", step=step)
        core.stop_sync.sync()
        core.step, self._is_due = step, False
        core.mark_saved()
        core.exit_if_stopped()

    def finish(self, step: int, model: nn.Module | None, tokenizer: Any = None) -> None:
        """`model` is None where no rank has the whole of it."""
        core = self.core
        core.step, stats = step, core.collect_stats()
        # The framework's exchange cannot be seen from here, and is part of compute.
        stats["compute_seconds"] = round(stats["compute_seconds"] + stats.pop("exchange_seconds"), 3)
        del stats["bytes_sent"], stats["slowest_rank"]
        if core.context.rank == 0 and self._options.saves_model:
            self._save_model(model, tokenizer)
        core.finish(stats, core.metrics.latest())

    def replace_model(self, model: nn.Module, step: int) -> None:
        """After the end, on rank 0: the result gets these weights of an earlier step, and its metrics."""
        metrics = metrics_of_step(self.core.folder, step)
        self._save_model(model, metrics=metrics)
        rank_status.result = {**(rank_status.result or {}), "metrics": metrics}

    def _save_model(
        self, model: nn.Module | None, tokenizer: Any = None, metrics: Mapping[str, Any] | None = None
    ) -> None:
        state = {} if model is None else unwrap(model).state_dict()
        if model is None or not all(isinstance(value, torch.Tensor) for value in state.values()):
            warn(
                "The model is sharded, or its state holds more than tensors, so the result gets no "
                f"model_uri. Save it yourself under {OUTPUT}, and pass save_model=False."
            )
            return
        self.core.save_model(unwrap(model), self._options.code, tokenizer, metrics=metrics)
        self.has_saved_model = True


def add_to_result(values: Mapping[str, Any]) -> None:
    """What a test or an evaluation after the training gives belongs in the result too."""
    if rank_status.result:
        numbers = {name: float(value) for name, value in _numbers_in(values).items()}
        finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        rank_status.result = {**rank_status.result, "metrics": rank_status.result["metrics"] | finite}


def rows_in(batch: Any) -> int:
    """The length of its first tensor, or 0. A tokenizer's output is a mapping but no dict."""
    leaves = tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
    return next((len(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim), 0)


def _numbers_in(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    }
