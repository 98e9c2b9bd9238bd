"""The callback for Lightning, whether it is imported as `lightning` or as `pytorch_lightning`."""

import math
import signal
import sys
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import torch

from airflow_torch.rank.status import rank_status
from airflow_torch.rank.torch_internals import tree_leaves
from airflow_torch.training import randomness
from airflow_torch.training.checkpoint import safe_load
from airflow_torch.training.checkpoint.manager import DEFAULT_KEEP
from airflow_torch.training.integrations import lightning_internals
from airflow_torch.training.integrations.callback_run import (
    CallbackOptions,
    CallbackRun,
    add_to_result,
    rows_in,
    start_callback_run,
)
from airflow_torch.training.integrations.lightning_best import (
    HYPERPARAMETERS,
    BestModelTracker,
    carry_over_best,
)
from airflow_torch.training.integrations.lightning_dataloader import LoaderPositioner, rewind_evaluation
from airflow_torch.training.model_recording import ModelCode

__all__ = ["AirflowCallback"]

_CHECKPOINT_NAME = "lightning.ckpt"
_ADVICE = "Set devices to the operator's nproc_per_node and num_nodes to its nnodes, or leave both out."
_SHARDING = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


def _callback_classes() -> list[Any]:
    """Each of the two packages takes only its own. Both are served, unless the script has chosen."""
    names = ("lightning", "pytorch_lightning")
    chosen = [name for name in names if name in sys.modules] or list(filter(find_spec, names)) or names[:1]
    return [import_module("lightning.pytorch" if name == "lightning" else name).Callback for name in chosen]


class AirflowCallback(*_callback_classes()):  # type: ignore[misc]
    """Pass it in `Trainer(callbacks=[...])`, for the task's tab and a resume on retry.

    :param every: steps between checkpoints; by default one an epoch, and one every five minutes
    :param keep: how many of the last checkpoints to keep
    :param save_model: whether the trained weights become the result's `model_uri`
    :param build: the class or function that makes the module from the fitted features. Its source is
        stored, with that of your code and the globals that it uses. A module whose
        `save_hyperparameters` has kept all its arguments needs none
    :param build_kwargs: keyword arguments for `build`; they are stored too
    :param predict: how to call the model, as `PredictOperator` takes it; it is stored as `build` is
    :param predict_kwargs: keyword arguments for `predict`
    """

    _best_tracker: ClassVar[BestModelTracker | None] = None  # the last fit's; another Trainer may test it

    def __init__(
        self,
        *,
        every: int | None = None,
        keep: int = DEFAULT_KEEP,
        save_model: bool = True,
        build: Callable[..., Any] | None = None,
        build_kwargs: Mapping[str, Any] | None = None,
        predict: Callable[..., Any] | None = None,
        predict_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        code = ModelCode(build, build_kwargs, predict, predict_kwargs)
        self._options = CallbackOptions.parse(every, keep, save_model, code)
        self._run: CallbackRun | None = None
        self._sigterm_handler: Any = None
        self._rank_state: dict[str, Any] = {}  # this rank's part of the checkpoint that is resumed
        self._epoch_metrics: lightning_internals.EpochMetrics | None = None
        self._unhook: Callable[[], object] = dict
        self._positioner = LoaderPositioner(None)
        self._logged: dict[str, Any] = {}
        self._step = 0
        self._is_due = False
        self._adds_to_result = True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._run = start_callback_run(self._options, trainer.world_size, _ADVICE)
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)
        self._positioner = LoaderPositioner({} if self._run else None)
        if self._run and (saved := self._run.resumed):
            _resume_from(trainer, saved.folder / _CHECKPOINT_NAME)
            file = _rank_state_file(trainer, saved.folder)
            self._rank_state = safe_load.load(file, read=partial(torch.load, file, "cpu", weights_only=True))
            self._positioner = LoaderPositioner(self._rank_state.get("samplers", {}))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._run and self._run.resumed:
            carry_over_best(trainer, checkpoint["callbacks"], self._rank_state.get("directory"))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            # Those given to `fit`. One from a `train_dataloader` hook is made only after the weights are set.
            self._run.set_training_data(*tree_leaves(lightning_internals.loaders_given_to_fit(trainer)))
            self._run.apply_settings(pl_module, trainer.strategy.root_device)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._restore_sigterm_handler()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._restore_sigterm_handler()
        if not self._run:
            return
        self._step = trainer.global_step
        self._run.set_training_data(*tree_leaves(trainer.train_dataloader))
        self._run.core.progress.set_length(*_training_length(trainer))
        self._epoch_metrics = lightning_internals.EpochMetrics(trainer)
        self._unhook = lightning_internals.after_each_batch(trainer, partial(self._save_if_due, trainer))
        if resumed := self._run.resumed:
            self._run.resume_order()
            self._positioner.resume(trainer, self._rank_state.get("order"))
            self._epoch_metrics.restore(self._rank_state.get("metrics", {}), resumed.metrics)
            self._logged = dict(trainer.callback_metrics)
            lightning_internals.finish_saved_step(
                trainer, partial(randomness.restore, self._rank_state, trainer.strategy.root_device)
            )

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._positioner.begin_epoch(trainer)
        if self._epoch_metrics:
            self._epoch_metrics.end_epoch()
        self._log(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._positioner.note_batch(trainer)
        if self._run:
            self._run.end_data_wait()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not (self._run and self._epoch_metrics):
            return
        self._epoch_metrics.add_earlier()
        batches = trainer.num_training_batches
        if math.isfinite(batches):
            self._run.count_batch(
                rows_in(batch) * trainer.world_size, trainer.current_epoch, batch_idx + 1, batches
            )
        if trainer.global_step != self._step:  # otherwise gradients are adding up
            self._step, ends_epoch = trainer.global_step, trainer.is_last_batch or batch_idx + 1 == batches
            self._log(trainer)
            self._is_due = self._run.after_step(self._step, ends_epoch=ends_epoch)
        self._run.start_data_wait()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, pl_module)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_evaluation(trainer, pl_module)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        rank_status.progress_count += 1

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._log(trainer)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run:
            is_sharded = any(kind.__name__ in _SHARDING for kind in type(trainer.strategy).__mro__)
            self._run.set_training_data(*tree_leaves(trainer.train_dataloader))
            self._run.finish(trainer.global_step, None if is_sharded else pl_module)
            has_saved = self._run.has_saved_model
            AirflowCallback._best_tracker = (
                BestModelTracker(self._run, trainer, pl_module) if has_saved else None
            )

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def _close(self) -> None:
        run, self._run, self._sigterm_handler, self._logged = self._run, None, None, {}
        self._unhook()
        self._positioner.close()
        self._positioner, self._rank_state, self._epoch_metrics, self._unhook = (
            LoaderPositioner(None),
            {},
            None,
            dict,
        )
        if run:
            run.core.close()

    def _begin_evaluation(self, trainer: Any, pl_module: Any) -> None:
        rewind_evaluation(trainer)
        if not self._run and self._best_tracker:
            self._adds_to_result = self._best_tracker.adopt_if_best(pl_module)

    def _restore_sigterm_handler(self) -> None:
        """Lightning's handler starts a collective wherever the rank is, then exits with 0 and no save."""
        if self._run and callable(self._sigterm_handler):
            signal.signal(signal.SIGTERM, self._sigterm_handler)

    def _log(self, trainer: Any) -> None:
        if self._run:
            # Lightning keeps every metric's last value. One that is new is another tensor.
            before, self._logged = self._logged, dict(trainer.callback_metrics)
            fresh = {name: value for name, value in self._logged.items() if before.get(name) is not value}
            self._run.log(trainer.global_step, fresh)
            self._run.start_data_wait()
        elif rank_status.result and self._adds_to_result:
            add_to_result(trainer.callback_metrics)

    def _save_if_due(self, trainer: Any) -> None:
        is_due, self._is_due = self._is_due, False
        # Resumed from its last step, Lightning would leave out all that follows it.
        is_last = trainer.global_step == trainer.max_steps
        if is_due and not is_last and not lightning_internals.is_stopping_early(trainer):
            self._save(trainer)

    def _save(self, trainer: Any) -> None:
        assert self._run
        assert self._epoch_metrics
        self._log(trainer)
        folder = self._run.store.path(self._step)
        with self._run.saving(via_temporary=True):
            folder.mkdir(parents=True, exist_ok=True)
            own = randomness.capture(trainer.strategy.root_device) | {
                "samplers": self._positioner.seeds,
                "order": self._positioner.order(),
                "metrics": self._epoch_metrics.capture(),
                "directory": str(Path.cwd()),
            }
            safe_load.refuse_unloadable("the state of the module's metrics", own["metrics"])
            torch.save(own, _rank_state_file(trainer, folder))
            trainer.save_checkpoint(folder / _CHECKPOINT_NAME, weights_only=False)
            lightning_internals.wait_for_checkpoint_io(trainer)
            if trainer.is_global_zero:
                _refuse_unloadable(folder / _CHECKPOINT_NAME)
        self._run.commit(self._step)
        self._run.start_data_wait()


def _refuse_unloadable(file: Path) -> None:
    try:
        if zipfile.is_zipfile(file):  # a plugin or a sharding strategy has a form of its own
            safe_load.load(file, unused=HYPERPARAMETERS)
    except safe_load.UnloadableError as error:
        raise safe_load.refusal_error(error.found) from None


def _rank_state_file(trainer: Any, folder: Path) -> Path:
    return folder / f"generators-{trainer.global_rank}.pt"


def _training_length(trainer: Any) -> tuple[int | None, int | None]:
    """The epochs and the batches of the whole training, where it has an end."""
    epochs, per_epoch = (
        trainer.max_epochs if (trainer.max_epochs or 0) > 0 else None,
        trainer.num_training_batches,
    )
    if trainer.max_steps < 0 or not math.isfinite(per_epoch):
        return epochs, None
    whole, rest = divmod(trainer.max_steps, math.ceil(per_epoch / trainer.accumulate_grad_batches))
    batches = min(
        whole * per_epoch + rest * trainer.accumulate_grad_batches, (epochs or whole + 1) * per_epoch
    )
    return math.ceil(batches / per_epoch), batches


def _resume_from(trainer: Any, file: Path) -> None:
    lightning_internals.resume_from(
        trainer, file, lambda read: safe_load.load(file, unused=HYPERPARAMETERS, read=read)
    )
