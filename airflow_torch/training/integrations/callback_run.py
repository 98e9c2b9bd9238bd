"""Goes along with a loop that a framework owns: reports on it, and says when it must save."""

import itertools
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.weights import whole_state
from airflow_torch.loading.loader import Loader
from airflow_torch.loading.observers import Handout
from airflow_torch.metrics.history import fit_folder, metrics_of_step
from airflow_torch.rank.status import rank_status
from airflow_torch.settings import environment
from airflow_torch.settings.arguments import as_bool, as_int
from airflow_torch.storage.location import Location
from airflow_torch.training import saving, stats
from airflow_torch.training.checkpoint.directory import Shelf
from airflow_torch.training.console import warn
from airflow_torch.training.disk_full import needing_room
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.environment import RunEnvironment
from airflow_torch.training.fits import next_fit, note_model
from airflow_torch.training.metrics import MOST_METRICS, Metrics
from airflow_torch.training.progress import Progress
from airflow_torch.training.stop_sync import Agreement
from airflow_torch.workspace.layout import fit_name

_SAVE_SECONDS = 300


@dataclass(frozen=True)
class Options:
    """The arguments of both callbacks."""

    every: int | None
    keep: int
    saves_model: bool

    @classmethod
    def checked(cls, every: object, keep: object, save_model: object) -> "Options":
        return cls(
            None if every is None else as_int("every", every, minimum=1),
            as_int("keep", keep, minimum=1),
            as_bool("save_model", save_model),
        )


def begin(options: Options, ranks: int, cure: str) -> "Escort | None":
    """None outside the operator. `ranks` is the framework's world size, and `cure` says how to set that."""
    if not os.environ.get(environment.CHECKPOINTS):
        return None
    if ranks != (launched := int(os.environ.get("WORLD_SIZE", ranks))):
        raise ConfigurationError(
            f"The task has {launched} ranks, and the Trainer believes in {ranks}, so they would not train "
            f"one model together. {cure}"
        )
    return Escort(options)


def report_afterwards(values: Mapping[str, Any]) -> None:
    """What a test or an evaluation after the training gives belongs in the result too."""
    if rank_status.result:
        numbers = {name: float(value) for name, value in _numbers(values).items()}
        finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        rank_status.result = {**rank_status.result, "metrics": rank_status.result["metrics"] | finite}


class Escort:
    """For one call of `fit` or `train`. Every rank makes the same calls, but for `log` and the marks."""

    def __init__(self, options: Options) -> None:
        rank_status.uses_library = True
        self._options = options
        self._around = RunEnvironment()
        self._world = DistributedContext(False, supervised=self._around.is_supervised, joins=False)
        self._is_first = self._world.rank == 0
        self._fit = fit = next_fit()
        self.shelf = Shelf(Path(os.environ[environment.CHECKPOINTS], fit_name(fit)), self._world)
        self.resumed = self.shelf.newest()
        self._folder = fit_folder(self._around.folder, fit)
        self._metrics = Metrics(self._folder if self._is_first else None, self._around.settings.attempt, fit)
        self._names: set[str] = set()
        self.has_saved_model = False
        self._progress = Progress(None, self._metrics.latest)
        self._step = self._saved_step = self.resumed.step if self.resumed else 0
        self._is_due = self._ended_epoch = False
        self._waiting_since: float | None = None
        self._waited = 0.0
        self._began = time.monotonic()
        self._agreement = Agreement(self._world)
        self._agreement.catch_sigterm()
        self._agreement.confer()
        self._saved_at = self._agreement.now
        rank_status.gauges = self._gauges
        if self.resumed:
            self._metrics.resume(self.resumed.step, self.resumed.metrics)
            self._world.say_once(f"Resuming from the checkpoint of step {self.resumed.step}.")

    @property
    def must_stop(self) -> bool:
        return self._agreement.must_stop

    def prepare(self, model: nn.Module, device: torch.device) -> None:
        """Follow the operator's settings."""
        settings = self._around.settings
        is_new = note_model(model)
        if self.resumed:  # from weights that began as those of start_from
            rank_status.has_loaded_start_from |= bool(settings.start_from)
        elif is_new:
            self._around.load_first_weights(model, speaks=self._is_first)
        if settings.collect_stats:
            self._world.clock.keep_spans(stats.MOST_SPANS // self._world.size, device)
        if self._is_first and settings.strategy and settings.strategy["name"] != "ddp":
            warn("The operator's strategy has no effect here: the framework's own settings decide.")

    def train_on(self, *sources: Any) -> None:
        """The first that is a Loader, or a DataLoader of one, has the features of the model."""
        found = (one for source in sources for one in (source, getattr(source, "dataset", None)))
        self._around.training_loader = next((one for one in found if isinstance(one, Loader)), None)

    def expect(self, epochs: int | None, batches: int | None) -> None:
        """The length of the whole training, as far as it is known."""
        self._progress = Progress(epochs, self._metrics.latest, batches)

    def mark_waiting(self) -> None:
        """The time from the latest of these calls to `mark_working` counts as waiting for data."""
        rank_status.beats += 1
        self._waiting_since = time.perf_counter()

    def mark_working(self) -> None:
        if self._waiting_since is not None:
            self._waited = time.perf_counter() - self._waiting_since
            self._world.clock.ended("data", self._waiting_since)
        self._waiting_since = None

    def count(self, rows: int, epoch: int, batch: int, batches: int) -> None:
        """A batch of about so many rows on all ranks is done: this one of the epoch's, counted from 1."""
        size = self._world.size
        self._progress.count(Handout(rows // size, rows, size, epoch, batch, batches, self._waited))

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if self._is_first:
            numbers = _numbers(values)
            self._names.update(itertools.islice(numbers.keys() - self._names, self._room_for_names()))
            self._metrics.record(step, {name: numbers[name] for name in numbers if name in self._names})

    def after_step(self, step: int, *, ends_epoch: bool) -> bool:
        """Whether to save now.

        A resume from an epoch's last step would leave out its validation, so that save waits for the next
        step, unless epochs have only one.
        """
        self._step, every = step, self._options.every
        self._agreement.after_step()
        if every is None:
            self._is_due |= self._ended_epoch and self._saved_step < step - 1
            self._is_due |= self._agreement.now - self._saved_at > _SAVE_SECONDS
        else:
            self._is_due |= step // every > self._saved_step // every
        can_save = self._ended_epoch or not ends_epoch
        self._ended_epoch = ends_epoch
        return can_save and (self._is_due or self.must_stop)

    @contextmanager
    def saving(self, *, via_temporary: bool = False) -> Iterator[None]:
        """Around the framework's save. The ranks meet first, or the save would hide one that hangs."""
        self._agreement.confer()
        with self._world.clock.phase("checkpoint"), rank_status.saving(), self._needing_room(via_temporary):
            yield

    def commit(self, step: int, *, best: int | None = None) -> None:
        """The framework has saved this step. If the task is being stopped, this ends the rank."""
        with self._world.clock.phase("checkpoint"), self._needing_room(False):
            with rank_status.saving():
                self._metrics.flush().result()
            self.shelf.commit(step, self._metrics.latest())
            self.shelf.prune({*self.shelf.committed(step)[: self._options.keep], best}, step)
        if self._is_first:
            rank_status.post("checkpoint", step=step)
        self._agreement.confer()
        self._is_due, self._saved_step, self._saved_at = False, step, self._agreement.now
        if self.must_stop:
            self._agreement.exit_after_saving(step)

    def go_back_to(self, step: int) -> None:
        """The framework has put the weights of that step into the model."""
        self._metrics.go_back_to(step)

    def finish(self, step: int, model: nn.Module | None) -> None:
        """`model` is None where no rank has the whole of it."""
        measured = stats.phase_stats(self._world)
        # The framework's exchange cannot be seen from here, and is part of compute.
        measured = {name: measured[name] for name in ("data_seconds", "checkpoint_seconds")} | {
            "compute_seconds": round(measured["compute_seconds"] + measured["exchange_seconds"], 3)
        }
        if self._around.settings.collect_stats:
            measured |= stats.write_timeline(self._world, self._folder)
        totals = {"seconds": round(time.monotonic() - self._began, 3), **self._progress.totals(), **measured}
        if self._is_first and self._options.saves_model:
            self._save_model(model)
        self._step = step
        rank_status.result = {
            "metrics": self._metrics.latest(),
            "steps": step,
            "resumed_from": self.resumed.step if self.resumed else None,
            "stats": totals,
        }
        self._world.close()

    def replace_model(self, model: nn.Module, step: int) -> None:
        """After the end, on rank 0: the result gets these weights of an earlier step, and its metrics."""
        self._save_model(model)
        rank_status.result = {**(rank_status.result or {}), "metrics": metrics_of_step(self._folder, step)}

    def close(self) -> None:
        """However the training ended. It waits for no other rank."""
        self._metrics.close()
        self._agreement.release_sigterm()

    def _save_model(self, model: nn.Module | None) -> None:
        state = {} if model is None else whole_state(model, keep=True)
        if model is None or not all(isinstance(value, torch.Tensor) for value in state.values()):
            warn(
                "The model is sharded, or its state holds more than tensors, so the result gets no "
                f"model_uri. Save it yourself under {environment.OUTPUT}, and pass save_model=False."
            )
            return
        saving.save_model(self._around, state, self._fit)
        self.has_saved_model = True

    def _needing_room(self, via_temporary: bool) -> AbstractContextManager[None]:
        return needing_room("a checkpoint", Location.parse(self.shelf.root), via_temporary=via_temporary)

    def _room_for_names(self) -> int:
        """A script that logs more than the history holds must not fail for it."""
        return max(0, MOST_METRICS - len(self._names) - len(self.resumed.metrics if self.resumed else ()))

    def _gauges(self) -> dict[str, Any]:
        return self._progress.gauges(self._step, self._world)


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
    }
