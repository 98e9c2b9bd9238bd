"""The life of one training on one rank, whoever owns the loop: start, progress, stop, model and result.

`Run` uses it for a script's own loop, and `CallbackRun` for Lightning's and the Trainer's.
"""

import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from airflow_torch.inference.meta_device import describe_names
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.saving import MAX_FILE_BYTES, ModelWriter
from airflow_torch.inference.weights import WeightSource, fill_model
from airflow_torch.metrics.history import fit_folder
from airflow_torch.rank.status import rank_status
from airflow_torch.settings.arguments import is_unset
from airflow_torch.training import fits, stats
from airflow_torch.training.console import info
from airflow_torch.training.disk_full import explain_disk_full_in_training
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.environment import RunEnvironment
from airflow_torch.training.metrics import MetricsLogger
from airflow_torch.training.model_recording import ModelCode, ModelRecorder
from airflow_torch.training.progress import ProgressTracker
from airflow_torch.training.steady_pace import SteadyPace
from airflow_torch.training.stop_sync import StopSync


class RunCore:
    """Every rank makes the same calls, unless a method says otherwise."""

    def __init__(self, *, in_framework: bool) -> None:
        """A framework takes the device and makes the process group itself."""
        rank_status.uses_training_library = True
        self.environment = environment = RunEnvironment()
        self.context = context = DistributedContext(
            False if in_framework else environment.settings.use_gpus,
            supervised=environment.is_supervised,
            creates_group=not in_framework,
        )
        # In a notebook, the next `start` is a cell that is run again, and should find its checkpoints.
        self.fit = fit = fits.next_fit() if in_framework or environment.is_supervised else 1
        self.folder = fit_folder(environment.folder, fit)
        self.metrics = MetricsLogger(
            self.folder if context.rank == 0 else None, environment.settings.attempt, fit
        )
        self.progress = ProgressTracker(None, self.metrics.latest_as_logged, context.timer)
        self.pace = SteadyPace(context.timer)
        self.strategy_name: str | None = None  # a framework has its own
        self.recorder = ModelRecorder(environment)
        self.stop_sync = StopSync(context)
        self.step = 0
        self.resumed_from: int | None = None
        self.saved_step = 0  # of the last checkpoint
        self._saved_at = 0.0
        self._began = time.monotonic()
        self._writes_timeline = False
        rank_status.read_stats = self._read_stats

    def record_timeline(self, device: torch.device) -> None:
        self._writes_timeline = True
        self.context.timer.keep_spans(stats.MAX_SPANS // self.context.world_size, device)

    def load_start_from(self, model: nn.Module) -> None:
        """For a framework's model, which has its memory."""
        if source := self.find_weights(model):
            self.fill(model, source)

    def find_weights(
        self,
        model: nn.Module,
        start_from: Any = None,
        new_weights: Sequence[str] = (),
        *,
        is_main: bool = True,
    ) -> WeightSource | None:
        """The operator's `start_from` wins for the main model. One that was trained keeps its weights."""
        of_operator = self.environment.settings.start_from if is_main else None
        if not fits.register_model(model) or is_unset(start_from := of_operator or start_from):
            return None
        rank_status.has_loaded_start_from |= bool(of_operator)
        return self.environment.find_weights(start_from, new_weights)

    def fill(
        self, model: nn.Module, source: WeightSource | None, shard: Callable[[], torch.device] | None = None
    ) -> None:
        with rank_status.slow_io():
            unused = fill_model(model, source, self.context.device, shard)
        if source:
            left_out = f", without {describe_names(unused)}, which the model lacks" if unused else ""
            self.context.info_once(f"Starting from the weights in {source.model}{left_out}")

    def resume(self, step: int, metrics: dict[str, Any], ranks: int) -> None:
        """Go on from a checkpoint that so many ranks saved, with the latest metrics that it holds."""
        self.step = self.saved_step = self.resumed_from = step
        self.metrics.resume(step, metrics)
        self.context.info_once(f"Resumed from the checkpoint of step {step}, saved by {ranks} ranks.")

    def mark_saved(self) -> None:
        """A resume would begin at this step. The time is that of the last `stop_sync.sync`."""
        self.saved_step, self._saved_at = self.step, self.stop_sync.now

    @property
    def seconds_since_save(self) -> float:
        """The same on every rank."""
        return self.stop_sync.now - self._saved_at

    def exit_if_stopped(self) -> None:
        """For when a checkpoint is committed. The exit code is the one that SIGTERM would have given."""
        if self.stop_sync.must_stop:
            self.context.info_once(f"Asked to stop: saved a last checkpoint at step {self.step}.")
            raise SystemExit(128 + signal.SIGTERM)

    def save_model(
        self,
        model: nn.Module,
        code: ModelCode,
        tokenizer: Any = None,
        max_file_bytes: int = MAX_FILE_BYTES,
        metrics: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns its URI. Rank 0 writes, and needs the others only if the state is sharded.

        :param metrics: those of these weights, if they are not the latest
        """
        # Before the slow part, which would hide that some rank never comes.
        writer, folder = ModelWriter(model.state_dict(), max_file_bytes), self.environment.output
        with rank_status.slow_io():
            if self.context.rank:
                writer.send()
            else:
                self.environment.check_owner()
                manifest, metrics = self.environment.manifest, metrics or self.metrics.latest()
                inputs = ModelInputs.from_manifest(manifest) if manifest else ModelInputs()
                record, files = self.recorder.record(model, code, tokenizer, self.step, metrics)
                with (
                    explain_disk_full_in_training("the model", folder),
                    fits.keeping_earlier_model(folder, self.fit),
                ):
                    info(f"Saved the model to {writer.write(folder, inputs, record, files)}")
        return (folder / writer.name).uri

    def collect_stats(self) -> dict[str, Any]:
        """At the end: the `stats` of the result."""
        measured = stats.phase_stats(self.context)
        if self._writes_timeline:
            measured |= stats.write_timeline(self.context, self.folder)
        return {"seconds": round(time.monotonic() - self._began, 3), **self.progress.totals(), **measured}

    def finish(self, run_stats: dict[str, Any], metrics: dict[str, float | None]) -> None:
        """The training has ended well: set the task's result, and leave the other ranks."""
        rank_status.result = {
            "metrics": metrics,
            "steps": self.step,
            "resumed_from": self.resumed_from,
            "stats": run_stats,
        }
        self.context.close()

    def close(self) -> None:
        """However it ended. The group stays open, or the other ranks would fail before this one reports."""
        self.metrics.close()
        self.stop_sync.release_sigterm()

    def _read_stats(self) -> dict[str, Any]:
        """For the task's tab; see `RankStatus`."""
        phases = {phase: round(seconds, 2) for phase, seconds in self.context.timer.seconds.items()}
        read: dict[str, Any] = {"phases": phases, "steady": self.pace.read()}
        if self.context.rank == 0:
            chosen = {"strategy": self.strategy_name, "parent": self.environment.parent_uri}
            read["progress"] = {"step": self.step, **self.progress.position(), **chosen}
        return read
