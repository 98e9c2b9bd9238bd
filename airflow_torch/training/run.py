"""The run: what a training loop calls."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from itertools import chain
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.optim import Optimizer

from airflow_torch.errors import ConfigurationError
from airflow_torch.inference.saving import MAX_FILE_BYTES
from airflow_torch.inference.wrapping import unwrap
from airflow_torch.loading.loader import Batch, Loader
from airflow_torch.loading.protocol import ResumableLoader, listening
from airflow_torch.metrics.history import fit_folder
from airflow_torch.rank.status import rank_status
from airflow_torch.settings.arguments import as_bool, as_choice, as_int
from airflow_torch.settings.strategies import StrategySetting, as_strategy
from airflow_torch.storage.location import Location
from airflow_torch.training import randomness, stats
from airflow_torch.training.checkpoint.schedule import CheckpointSchedule, as_interval
from airflow_torch.training.checkpoint.train_state import TrainState
from airflow_torch.training.console import info, warn
from airflow_torch.training.core import RunCore
from airflow_torch.training.evaluation import eval_mode, mean_over_rows
from airflow_torch.training.loop import LoopTracker
from airflow_torch.training.model_recording import ModelCode
from airflow_torch.training.optimizer_step import step_optimizers
from airflow_torch.training.strategies.wrapped_models import WrappedModels
from airflow_torch.training.token_weighting import TokenWeighting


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
        self._core = core = RunCore(in_framework=False)
        self.rank: int = core.context.rank
        self.world_size: int = core.context.world_size
        self.device: torch.device = core.context.device
        self._seed = seed
        self._models = WrappedModels(core.environment.settings.strategy or strategy, core.context)
        core.strategy_name = self._models.strategy_name
        self._loop = LoopTracker(core, self._models)
        self._tokens = TokenWeighting(core.context, across_ranks=self._models.strategy_class.weighs_loss)
        self._state: TrainState | None = None
        self._checkpoints: CheckpointSchedule | None = None
        self._scratch: Location | None = None  # for checkpoints that last only as long as the run
        self._model_saved_at: int | None = None  # the step
        self._metrics_of_saved_model: dict[str, float | None] = {}
        core.progress.set_length(epochs)
        if core.environment.settings.collect_stats or collect_stats:
            core.record_timeline(self.device)
        self._cleanup = ExitStack()
        self._cleanup.callback(core.close)
        self._cleanup.callback(self._models.close)
        self._cleanup.callback(self._tokens.close)
        self._cleanup.enter_context(listening(self._loop))
        randomness.seed_all(seed)

    @property
    def global_step(self) -> int:
        """The calls of `step` so far, those before a resume included."""
        return self._core.step

    def loader(self, split: str = "train", **settings: Any) -> Loader:
        """A `Loader` of the task's dataset, for this rank and device, with the run's seed.

        :param split: the split to read
        :param settings: the other arguments of `Loader`; `dataset=` names one of the task's, or any other
        """
        dataset = self._core.environment.choose_dataset(settings.pop("dataset", None))
        loader = Loader(dataset, split, **{"seed": self._seed, "device": self.device, **settings})
        if split == "train" and self._core.environment.training_loader is None:
            self._core.environment.training_loader = loader
        return loader

    def wrap(
        self,
        model: nn.Module,
        *,
        start_from: Any = None,
        new_weights: str | Sequence[str] = (),
        **options: Any,
    ) -> nn.Module:
        """Move the model to the device, and keep it in step across the ranks, by the run's strategy.

        Reentrant activation checkpointing needs `find_unused_parameters=False`. Under FSDP, all ranks must
        run the same forward passes, and an unused parameter gets a zero gradient, so weight decay shrinks it.

        :param model: your module, which is then the `.module` of what is returned. If it was built on the
            meta device, it is sharded first, and then loaded or initialized by its own methods
        :param start_from: weights to begin with: a training result, its `model_uri`, or a Hugging Face folder
            of safetensors. For the first model, the operator's wins where it is given
        :param new_weights: the modules or weights, such as "score" or "*.lora_*", that keep their initial
            values if `start_from` lacks them or has another shape
        :param options: for DDP, PowerSGD or `fully_shard`. Those of a strategy that is not in use are ignored
        """
        strategy = self._models.strategy_class
        if self._state and (strategy.has_own_state or strategy.is_sharded):
            raise ConfigurationError("Call run.wrap before run.resume: the strategy has state to restore.")
        core, is_first = self._core, not self._models
        new_weights = [new_weights] if isinstance(new_weights, str) else new_weights
        source = core.find_weights(model, start_from, new_weights, is_main=is_first)
        core.fill(model, source, lambda: self._models.shard(model, options))
        if is_first and self.rank:
            randomness.seed_rank(self._seed, self.rank, 0)
        return self._models.wrap(model, options)

    def resume(self, **objects: Any) -> int | None:
        """Name what checkpoints hold, and restore it from the newest. Return that one's step, if any.

        :param objects: by any names: what has `state_dict` and `load_state_dict`, a `torch.Generator`, or
            a dict of plain values, which is refilled in place
        """
        if self._state:
            raise ConfigurationError(
                "Call run.resume once, with all the objects that checkpoints should hold."
            )
        self._state = TrainState(objects, self._models, self._core.context, self._seed)
        if folder := self._core.environment.checkpoints:
            self._start_checkpoints(self._state, fit_folder(folder, self._core.fit))
        return self._core.resumed_from

    def backward(
        self,
        loss: torch.Tensor,
        *,
        tokens: int | torch.Tensor | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        """Back-propagate this rank's mean loss, weighted so that every row of the step counts alike.

        With a DataLoader that has workers, it cannot see the batches, and weights all ranks alike.

        :param loss: the mean over this rank's batch
        :param tokens: how many tokens `loss` is the mean of. Then every token of the step counts alike, over
            all its ranks and batches, and the gradients have their true size only inside `step`
        :param scaler: scales the loss; give it to `step` too
        """
        if self._loop.has_gradients and self._tokens.is_in_step != (tokens is not None):
            raise ConfigurationError("Give tokens to every run.backward of a step, or to none of them.")
        weight = self._loop.train_on_latest()
        if tokens is not None:
            loss = weighted = self._tokens.weigh(loss, tokens)
        else:
            weighted = loss * weight if weight != 1 and self._models.strategy_class.weighs_loss else loss
        self._loop.has_gradients = True
        if scaler is not None and scaler.is_enabled():
            # The scaler expects an overflow now and then, and skips that step.
            scaler.scale(weighted).backward()
        else:
            weighted.backward()
            self._core.stop_sync.watch_loss(self.global_step + 1, loss)
        for strategy in self._models:
            strategy.after_backward()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Around the forward and backward of all but the last batch of a step, to exchange gradients once."""
        with ExitStack() as stack:
            for strategy in self._models:
                stack.enter_context(strategy.no_sync())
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
        with self._models.stepping(optimizers, self._loop.end_step):
            if self._tokens.is_in_step:
                # The models' too, for an optimizer that takes its step in a later call.
                groups = [group["params"] for optimizer in optimizers for group in optimizer.param_groups]
                self._tokens.divide_gradients(
                    chain(*groups, *(one.wrapped.parameters() for one in self._models))
                )
            step_optimizers(optimizers, clip_grad_norm, scaler)
        rank_status.progress_count += 1
        self._core.stop_sync.after_step()
        self._core.pace.after_step()
        if self.rank == 0:
            self._core.progress.show_if_due(self.global_step)

    def log(self, **metrics: Any) -> None:
        """Record numbers at the current step. Rank 0's are kept.

        :param metrics: numbers, or tensors of one number, under at most 1,000 names
        """
        rank_status.progress_count += 1
        if self.rank == 0:
            self._core.metrics.record(self.global_step, metrics)

    def checkpoint(
        self,
        every: int | timedelta | None = None,
        *,
        keep: int | None = None,
        best: str | None = None,
        mode: Literal["min", "max"] = "min",
    ) -> None:
        """Save now, or at an interval, behind training. Make it the last call of the loop's body.

        :param every: the steps or the time between two checkpoints; by default this call saves one
        :param keep: how many of the last checkpoints to keep; 3 until it is first given
        :param best: also keep the best one by this metric, among those saved at a step that logged it
        :param mode: "min" if a lower value of `best` is better, "max" if a higher one is
        """
        if not self._state:
            raise ConfigurationError("Call run.resume(model=..., ...) first: it names what checkpoints hold.")
        if best is not None and not self._checkpoints:
            # Nothing is to be resumed, but the best must last until restore_best.
            name = self._core.context.from_rank_zero(lambda: uuid.uuid4().hex)
            self._scratch = self._core.folder / f"checkpoints-{name}"
            self._start_checkpoints(self._state, self._scratch)
        if self._checkpoints:
            self._checkpoints.request(
                as_interval(every),
                None if keep is None else as_int("keep", keep, minimum=1),
                None if best is None else (best, as_choice("mode", mode, ("min", "max"))),
            )

    def restore_best(self) -> None:
        """Put the best checkpoint's weights into the models, as before `save_model`.

        The result's metrics go back to that step too. What is logged afterwards is added to them.
        """
        if self._model_saved_at == self.global_step:  # unless it is saved again, that is not the best one
            self._metrics_of_saved_model = self._metrics_of_saved_model or self._core.metrics.latest()
        if not (self._checkpoints and self._checkpoints.restore_best()):
            raise ConfigurationError(
                "run.restore_best found no checkpoint with a score. Call run.checkpoint(best=NAME) right "
                "after run.log has logged a finite NAME."
            )

    def evaluate(self, loader: ResumableLoader, metric: Callable[[Batch], Any]) -> Any:
        """The mean of `metric` over every row, the same on all ranks, without gradients.

        The models that were given to `wrap` or `resume` are in eval mode meanwhile.

        :param loader: its position does not change
        :param metric: a function from a batch to its mean, or to a value for each row; or to a dict of
            those, for a dict of means
        """
        self._models.synchronize()
        models = [*(one.wrapped for one in self._models), *(self._state.modules if self._state else ())]
        hook, self._loop.between_batches = self._loop.between_batches, None
        try:
            with eval_mode(models):
                return mean_over_rows(loader.all_batches(), metric, self._core.context)
        finally:
            self._loop.between_batches = hook
            self._loop.forget_untrained()

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, joined along the first dimension in rank order.

        :param tensor: this rank's part; the lengths may differ
        """
        return self._core.context.all_gather_tensor(tensor)

    def heartbeat(self) -> None:
        """Say that this rank is at work, in long code that uses no loader and no model."""
        rank_status.progress_count += 1

    def save_model(
        self,
        model: nn.Module,
        *,
        build: Callable[..., nn.Module] | None = None,
        build_kwargs: Mapping[str, Any] | None = None,
        predict: Callable[..., Any] | None = None,
        predict_kwargs: Mapping[str, Any] | None = None,
        tokenizer: Any = None,
        max_file_bytes: int = MAX_FILE_BYTES,
    ) -> str:
        """Write the weights as safetensors, with all that is needed to use them. Return the `model_uri`.

        What cannot be stored, such as a secret, is left out with a warning. The weights are saved regardless.

        :param model: wrapped or not; the files have the names of your own module's `state_dict`
        :param build: the class or function that makes the module from the fitted features. Its source is
            stored, with that of your code and the globals that it uses. A Hugging Face model needs none
        :param build_kwargs: keyword arguments for `build`; they are stored too
        :param predict: how to call the model, as `PredictOperator` takes it; it is stored as `build` is
        :param predict_kwargs: keyword arguments for `predict`
        :param tokenizer: is saved for `from_pretrained`; by default that of the dataset's `Text` feature
        :param max_file_bytes: a larger model is cut into files of this size, and its URI is their index
        """
        max_file_bytes = as_int("max_file_bytes", max_file_bytes, minimum=1)
        self._models.synchronize()
        if isinstance(trained := self._loop.trained_loader, Loader):
            self._core.environment.training_loader = trained
        code = ModelCode(build, build_kwargs, predict, predict_kwargs)
        uri = self._core.save_model(unwrap(model), code, tokenizer, max_file_bytes)
        self._model_saved_at, self._metrics_of_saved_model = self.global_step, {}
        return uri

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        try:
            with self._cleanup:
                if error is None or (isinstance(error, SystemExit) and not error.code):
                    self._finish()
        finally:
            if self._scratch and self.rank == 0:
                self._scratch.remove()

    def _start_checkpoints(self, state: TrainState, folder: Location) -> None:
        self._checkpoints = CheckpointSchedule(folder, state, self._core, self._loop)
        self._cleanup.callback(self._checkpoints.close)
        self._checkpoints.start()

    def _finish(self) -> None:
        core = self._core
        self._models.synchronize()
        if self._checkpoints:
            with core.context.timer.phase("checkpoint"):
                self._checkpoints.manager.wait()
        core.stop_sync.sync()
        if self._checkpoints:
            self._checkpoints.manager.prune()  # now that every rank's receipt is in
        run_stats = {**core.collect_stats(), "strategy": self._models.strategy_name}
        if self.rank == 0:
            core.progress.show(core.step)
            info(stats.describe(run_stats, self.world_size))
            if timeline := run_stats.get("timeline_uri"):
                info(f"Perfetto opens the ranks' timeline: {timeline}")
            if self._loop.has_gradients and not core.step:
                warn("The loop never called run.step(optimizer), so no step was counted.")
        self._models.close()  # before the group, which DDP holds
        core.finish(run_stats, core.metrics.latest() | self._metrics_of_saved_model)
