"""The run: what a training loop calls."""

import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.weights import whole_state
from airflow_torch.loading import observers
from airflow_torch.loading.loader import Batch, Loader, whole_pass
from airflow_torch.metrics.history import fit_folder
from airflow_torch.rank.status import rank_status
from airflow_torch.settings.arguments import as_bool, as_choice, as_int
from airflow_torch.settings.strategies import StrategySetting, as_strategy
from airflow_torch.storage.location import Location
from airflow_torch.training import randomness, saving, stats
from airflow_torch.training.checkpoint.manager import Keeper
from airflow_torch.training.checkpoint.schedule import Checkpointer, no_best
from airflow_torch.training.checkpoint.train_state import Resumable
from airflow_torch.training.console import say, warn
from airflow_torch.training.distributed import DistributedContext
from airflow_torch.training.environment import RunEnvironment
from airflow_torch.training.evaluation import evaluating, mean_over_rows
from airflow_torch.training.fits import next_fit, note_model
from airflow_torch.training.loop import Loop
from airflow_torch.training.metrics import Metrics
from airflow_torch.training.progress import Progress
from airflow_torch.training.stop_sync import Agreement
from airflow_torch.training.strategies.wrapped_models import Replicas


def start(
    *,
    seed: int = 0,
    epochs: int | None = None,
    strategy: StrategySetting = "ddp",
    collect_stats: bool = False,
) -> "Run":
    """Join the other ranks, take this rank's device and seed the generators. Use it in a `with`.

    :param seed: for Python, numpy, torch and the loaders
    :param epochs: how many the loop will run; only the progress line and the tab use it, for the time left
    :param strategy: as the operator's, which wins where it is given
    :param collect_stats: write each rank's timeline, even if the operator does not ask for it
    """
    return Run(
        as_int("seed", seed, minimum=0),
        None if epochs is None else as_int("epochs", epochs, minimum=0),
        as_strategy(strategy) or {"name": "ddp"},
        as_bool("collect_stats", collect_stats),
    )


class Run:
    """What `start` returns. Its `rank`, `world_size` and `device` are those of this process.

    Every rank makes the same calls in the same order. `log` and `heartbeat` are free of that rule.
    """

    def __init__(self, seed: int, epochs: int | None, strategy: dict[str, Any], collect_stats: bool) -> None:
        rank_status.uses_library = True
        self._seed = seed
        self._around = RunEnvironment()
        settings = self._around.settings
        self._world = DistributedContext(settings.use_gpus, supervised=self._around.is_supervised)
        self.rank: int = self._world.rank
        self.world_size: int = self._world.size
        self.device: torch.device = self._world.device
        self._background = ThreadPoolExecutor(1, "airflow-torch-saver")
        # In a notebook, the next call is a cell that is run again, and should find its checkpoints.
        self._fit = next_fit() if self._around.is_supervised else 1
        self._folder = fit_folder(self._around.folder, self._fit)
        self._metrics = Metrics(self._folder if self.rank == 0 else None, settings.attempt, self._fit)
        self._progress = Progress(epochs, self._metrics.latest)
        self._loop = Loop(self._world.clock, self._progress.count, self._before_validation)
        self._agreement = Agreement(self._world)
        self._replicas = Replicas(settings.strategy or strategy, self._world)
        self._collects_stats = settings.collect_stats or collect_stats
        if self._collects_stats:
            self._world.clock.keep_spans(stats.MOST_SPANS // self.world_size, self.device)
        self._state: Resumable | None = None
        self._scratch: Location | None = None
        self._saved_step: int | None = None
        self._metrics_of_saved: dict[str, float | None] = {}
        self._checkpointed_models: list[nn.Module] = []
        self._keeper: Keeper | None = None
        self._checkpointer: Checkpointer | None = None
        self._began = time.monotonic()
        rank_status.gauges = self._gauges
        observers.observers.append(self._loop)
        randomness.seed_all(seed)

    @property
    def global_step(self) -> int:
        """The calls of `step` so far, those before a resume included."""
        return self._loop.step

    def loader(self, split: str = "train", **settings: Any) -> Loader:
        """A `Loader` of the task's dataset, for this rank and device, with the run's seed.

        :param split: the split to read
        :param settings: the other arguments of `Loader`; `dataset=` names another dataset
        """
        dataset = settings.pop("dataset", None) or self._around.dataset
        loader = Loader(dataset, split, **{"seed": self._seed, "device": self.device, **settings})
        if split == "train" and self._around.training_loader is None:
            self._around.training_loader = loader
        return loader

    def wrap(self, model: nn.Module, **options: Any) -> nn.Module:
        """Move the model to the device, and keep it in step across the ranks, by the run's strategy.

        :param model: your module, which is then the `.module` of what is returned
        :param options: for DDP, PowerSGD or `fully_shard`. Those of a strategy that is not in use are ignored
        """
        if self._state and self._replicas.kind.has_state:
            raise ConfigurationError("Call run.wrap before run.resume: the strategy has state to restore.")
        is_new = note_model(model)
        if not self._replicas:
            if is_new:
                self._around.load_first_weights(model, speaks=self.rank == 0)
            if self.rank:
                randomness.seed_apart(self._seed, self.rank, 0)
        return self._replicas.wrap(model, options)

    def resume(self, **objects: Any) -> int | None:
        """Name what checkpoints hold, and restore it from the newest. Return that one's step, if any.

        :param objects: by any names: what has `state_dict` and `load_state_dict`, a `torch.Generator`, or
            a dict of plain values, which is refilled in place
        """
        if self._state:
            raise ConfigurationError(
                "Call run.resume once, with all the objects that checkpoints should hold."
            )
        self._checkpointed_models = [one for one in objects.values() if isinstance(one, nn.Module)]
        self._state = Resumable(objects, self._replicas, self._world, self._seed)
        if self._around.checkpoints is None:
            return None
        return self._keep_checkpoints(self._state, fit_folder(self._around.checkpoints, self._fit))

    def backward(self, loss: torch.Tensor, *, scaler: torch.amp.GradScaler | None = None) -> None:
        """Back-propagate this rank's mean loss, weighted so that every row of the step counts alike.

        :param loss: the mean over this rank's batch
        :param scaler: scales the loss; give it to `step` too
        """
        weight = self._loop.train_on_latest()
        self._loop.has_gradients = True
        weighted = loss * weight if weight != 1 and self._replicas.kind.weighs_loss else loss
        if scaler is not None and scaler.is_enabled():
            # The scaler expects an overflow now and then, and skips that step.
            scaler.scale(weighted).backward()
        else:
            weighted.backward()
            self._agreement.watch_loss(self.global_step + 1, loss)
        for replica in self._replicas:
            replica.after_backward()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Around the forward and backward of all but the last batch of a step, to exchange gradients once."""
        with ExitStack() as stack:
            for replica in self._replicas:
                stack.enter_context(replica.no_sync())
            yield

    def step(
        self,
        *optimizers: Optimizer,
        clip_grad_norm: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Clip if asked, step each optimizer, zero its gradients, and exchange by the strategy.

        Use it in place of `optimizer.step()`: strategies, checkpoints and stops depend on it.

        :param optimizers: all that take this step
        :param clip_grad_norm: the largest norm of all their gradients together
        :param scaler: the one that `backward` was given; it is updated here
        """
        with self._replicas.stepping(optimizers, self._loop.end_step):
            if clip_grad_norm is not None:
                for optimizer in optimizers if scaler else ():
                    scaler.unscale_(optimizer)  # type: ignore[union-attr]
                groups = [group for optimizer in optimizers for group in optimizer.param_groups]
                nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], clip_grad_norm)
            for optimizer in optimizers:
                scaler.step(optimizer) if scaler else optimizer.step()
                optimizer.zero_grad()
            if scaler:
                scaler.update()
        rank_status.beats += 1
        self._agreement.after_step()
        if self.rank == 0:
            self._progress.show_if_due(self.global_step)

    def log(self, **metrics: Any) -> None:
        """Record numbers at the current step. Rank 0's are kept.

        :param metrics: numbers, or tensors of one number, under at most 1,000 names
        """
        rank_status.beats += 1
        if self.rank == 0:
            self._metrics.record(self.global_step, metrics)

    def checkpoint(
        self,
        every: int | None = None,
        *,
        keep: int | None = None,
        best: str | None = None,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        """Save now, or each `every` steps, behind training. Make it the last call of the loop's body.

        :param every: the steps between two checkpoints; by default this call saves one
        :param keep: how many of the last checkpoints to keep; 3 until it is first given
        :param best: also keep the best one by this metric, among those saved at a step that logged it
        :param mode: "min" if a lower value of `best` is better, "max" if a higher one is
        """
        if not self._state:
            raise ConfigurationError("Call run.resume(model=..., ...) first: it names what checkpoints hold.")
        if best is not None and not self._checkpointer:
            # Nothing is to be resumed, but the best must last until restore_best.
            self._scratch = self._folder / f"checkpoints-{self._world.from_all(uuid.uuid4().hex)[0]}"
            self._keep_checkpoints(self._state, self._scratch)
        if self._checkpointer:
            self._checkpointer.request(
                None if every is None else as_int("every", every, minimum=1),
                None if keep is None else as_int("keep", keep, minimum=1),
                None if best is None else (best, as_choice("mode", mode, ("min", "max"))),
            )

    def restore_best(self) -> None:
        """Put the best checkpoint's weights into the models, as before `save_model`.

        The result's metrics go back to that step too. What is logged afterwards is added to them.
        """
        if not self._checkpointer:
            raise no_best()
        if self._saved_step == self.global_step:  # unless it is saved again, the model is not the best one
            self._metrics_of_saved = self._metrics_of_saved or self._metrics.latest()
        self._checkpointer.restore_best()

    def evaluate(self, loader: Loader, metric: Callable[[Batch], Any]) -> Any:
        """The mean of `metric` over every row, the same on all ranks, without gradients.

        The models that were given to `wrap` or `resume` are in eval mode meanwhile.

        :param loader: its position does not change
        :param metric: a function from a batch to its mean, or to a value for each row; or to a dict of
            those, for a dict of means
        """
        self._replicas.settle()
        hook, self._loop.between_batches = self._loop.between_batches, None
        try:
            with evaluating([*(replica.wrapped for replica in self._replicas), *self._checkpointed_models]):
                return mean_over_rows(whole_pass(loader), metric, self._world)
        finally:
            self._loop.between_batches = hook
            self._loop.forget_untrained()

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, joined along the first dimension in rank order.

        :param tensor: this rank's part; the lengths may differ
        """
        return self._world.concatenate(tensor)

    def heartbeat(self) -> None:
        """Say that this rank is at work, in long code that uses no loader and no model."""
        rank_status.beats += 1

    def save_model(self, model: nn.Module) -> str:
        """Write the weights as safetensors, with the fitted features beside them. Return the file's URI.

        :param model: wrapped or not; the file has the names of your own module's `state_dict`
        """
        self._replicas.settle()
        state = whole_state(model, keep=self.rank == 0)
        if isinstance(trained := self._loop.trained_loader, Loader):
            self._around.training_loader = trained
        if self.rank == 0:
            saving.save_model(self._around, state, self._fit)
        self._saved_step, self._metrics_of_saved = self.global_step, {}
        return self._around.model_file.uri

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        observers.observers.remove(self._loop)
        try:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                self._finish()
            elif self._keeper:
                # The group stays open: closing it would fail the other ranks before this one has reported.
                with suppress(Exception):
                    self._keeper.wait()
        finally:
            self._replicas.close()
            self._metrics.close()
            with rank_status.saving():
                self._background.shutdown()
            self._agreement.release_sigterm()
            self._loop.close()
            if self._scratch and self.rank == 0:
                self._scratch.remove()

    def _keep_checkpoints(self, state: Resumable, folder: Location) -> int | None:
        attempt = self._around.settings.attempt
        self._keeper = Keeper(folder, self._around.folder, attempt, self._world, self._background)
        self._checkpointer = Checkpointer(
            state, self._keeper, self._agreement, self._loop, self._metrics, self._world
        )
        self._checkpointer.resume()
        return self._checkpointer.resumed_from

    def _gauges(self) -> dict[str, Any]:
        return self._progress.gauges(self.global_step, self._world)

    def _before_validation(self, handout: observers.Handout) -> None:
        if handout.world_size == self.world_size:  # otherwise the other ranks are not here
            self._replicas.settle()

    def _finish(self) -> None:
        self._replicas.settle()
        if self._keeper:
            with self._world.clock.phase("checkpoint"):
                self._keeper.wait()
        self._agreement.confer()
        if self._keeper:
            self._keeper.prune()
        measured = {"strategy": self._replicas.name, **stats.phase_stats(self._world)}
        if self._collects_stats:
            measured |= stats.write_timeline(self._world, self._folder)
        if self.rank == 0:
            self._progress.show(self.global_step)
            say(stats.describe(measured, self.world_size))
            if timeline := measured.get("timeline_uri"):
                say(f"Perfetto opens the ranks' timeline: {timeline}")
            if self._loop.has_gradients and not self.global_step:
                warn("The loop never called run.step(optimizer), so no step was counted.")
        rank_status.result = {
            "metrics": self._metrics.latest() | self._metrics_of_saved,
            "steps": self.global_step,
            "resumed_from": self._checkpointer.resumed_from if self._checkpointer else None,
            "stats": {
                "seconds": round(time.monotonic() - self._began, 3),
                **self._progress.totals(),
                **measured,
            },
        }
        self._replicas.close()  # before the group, which DDP holds
        self._world.close()
