"""The callback for the Hugging Face Trainer."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from torch.serialization import get_unsafe_globals_in_checkpoint
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.training.checkpoint import safe_load
from airflow_torch.training.checkpoint.manager import DEFAULT_KEEP
from airflow_torch.training.integrations import hf_internals
from airflow_torch.training.integrations.callback_run import (
    CallbackOptions,
    CallbackRun,
    add_to_result,
    start_callback_run,
)
from airflow_torch.training.integrations.hf_batches import TrainerBatches
from airflow_torch.training.integrations.hf_dataloader import accept_loaders, override_attributes
from airflow_torch.training.model_recording import ModelCode

__all__ = ["AirflowCallback"]

_ADVICE = "On CPUs, set use_cpu=True in the TrainingArguments, or ACCELERATE_USE_CPU=true."
_NOT_METRICS = ("epoch", "step", "total_flos")
_PICKLES = ("optimizer.pt", "scheduler.pt", "scaler.pt")  # which the Trainer loads with weights_only=True


class AirflowCallback(TrainerCallback):
    """Pass it in `Trainer(callbacks=[...])`, for the task's tab, a resume on retry, and Loaders as datasets.

    With a Loader, `data_collator` gets unpadded rows; without a collator, lists are padded with 0. On several
    ranks, predictions are not in stored order.

    :param every: steps between checkpoints, besides the Trainer's own; by default one an epoch, and one
        every five minutes
    :param keep: how many of the last checkpoints to keep, besides the Trainer's best
    :param save_model: whether the trained weights become the result's `model_uri`
    :param build: the class or function that makes the module from the fitted features. Its source is
        stored, with that of your code and the globals that it uses. A Hugging Face model needs none
    :param build_kwargs: keyword arguments for `build`; they are stored too
    :param predict: how to call the model, as `PredictOperator` takes it; it is stored as `build` is
    :param predict_kwargs: keyword arguments for `predict`
    """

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
        self._handler: Any = None  # the Trainer's, which holds its callbacks
        self._redirection = ExitStack()
        self._steps_in_epoch = self._rows_in_step = 1

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = hf_internals.find_calling_trainer()
        accept_loaders(trainer)
        # No hook runs before `train` has chosen its checkpoint, or before a save.
        hf_internals.wrap_method(trainer, "train", self._train)
        hf_internals.wrap_method(trainer, hf_internals.SAVE_CHECKPOINT, self._save)
        hf_internals.wrap_method(trainer, hf_internals.LOAD_BEST_MODEL, self._load_best)
        self._handler = trainer.callback_handler

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._handler is None:
            raise ConfigurationError(
                "AirflowCallback must be there when the Trainer is made: pass Trainer(callbacks=[...]) in "
                "place of add_callback."
            )
        if not self._run:
            return
        store = self._run.store
        # We prune, since the Trainer would remove the old checkpoint before the new one has its receipt.
        self._redirection.enter_context(
            override_attributes(
                args, output_dir=store.folder.uri, save_total_limit=None, save_only_model=False
            )
        )
        if (step := _best_step(state)) and (best := store.path(step)).exists():
            state.best_model_checkpoint = str(best)  # a mirror has another path in each try
        if self._run.resumed and not args.restore_callback_states_from_checkpoint:
            _restore_states(self._handler.callbacks, state.stateful_callbacks)
        self._run.apply_settings(given["model"], args.device)
        self._run.core.progress.set_length(
            self._measure(args, state, given["train_dataloader"]), state.max_steps
        )

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._run:
            self._run.end_data_wait()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._run:
            return
        epoch, before = divmod(state.global_step - 1, self._steps_in_epoch)
        self._run.count_batch(self._rows_in_step, epoch, before + 1, self._steps_in_epoch)
        ends_epoch = before + 1 == self._steps_in_epoch
        if self._run.after_step(state.global_step, ends_epoch=ends_epoch) and not _is_over(state, control):
            control.should_save = True
        self._run.start_data_wait()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Resumed from its very end, the Trainer would take one more step, or go on after an early stop.
        if self._run and not _is_over(state, control):
            if state.is_world_process_zero:
                _refuse_unloadable(self._run.store.path(state.global_step))
            self._run.commit(state.global_step, best_step=_best_step(state))
        self._start_data_wait()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        values = _metrics_in(logs or {})
        if self._run:
            self._run.log(state.global_step, values)
            self._run.start_data_wait()
        else:
            add_to_result(values)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._start_data_wait()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._start_data_wait()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._redirection.close()

    def _train(
        self,
        trainer: Any,
        original: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        # A search draws other settings in each try, so its trials cannot be resumed.
        run = (
            None if trial is not None else start_callback_run(self._options, trainer.args.world_size, _ADVICE)
        )
        if run is None:
            return original(resume_from_checkpoint, trial, *rest, **named)
        self._run = run
        run.set_training_data(trainer.train_dataset)
        run.resume_order()
        try:
            with closing(run.core), self._redirection, safe_load.allow_plain_values():
                checkpoint = str(run.resumed.folder) if run.resumed else resume_from_checkpoint
                output = original(checkpoint, trial, *rest, **named)
                model = None if _is_sharded(trainer) else trainer.model
                run.finish(trainer.state.global_step, model, _tokenizer_of(trainer))
        finally:
            self._run = None
        return output

    def _save(self, trainer: Any, original: Callable[..., None], *rest: Any, **named: Any) -> None:
        with self._run.saving() if self._run else ExitStack():
            original(*rest, **named)

    def _load_best(self, trainer: Any, original: Callable[[], None]) -> None:
        best, step = trainer.state.best_model_checkpoint, _best_step(trainer.state)
        if self._run and not Path(best).exists():  # the Trainer would only warn
            raise DamagedDataError(
                f"load_best_model_at_end needs {best}, which is gone. Put it back, or leave that setting out."
            )
        original()
        if self._run and step:
            self._run.core.metrics.rewind_to(step)
            # The Trainer's last line sums up the whole training.
            self._run.log(trainer.state.global_step, _metrics_in(trainer.state.log_history[-1]))

    def _measure(self, args: Any, state: Any, batches: Any) -> int:
        """Returns the epochs. The Trainer takes data of no known length as one."""
        try:
            self._steps_in_epoch = max(1, math.ceil(len(batches) / args.gradient_accumulation_steps))
        except TypeError:
            self._steps_in_epoch = state.max_steps
        if isinstance(batches, TrainerBatches):
            self._rows_in_step = round(len(batches.dataset) / self._steps_in_epoch)
        else:
            self._rows_in_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        return math.ceil(state.max_steps / self._steps_in_epoch)

    def _start_data_wait(self) -> None:
        if self._run:
            self._run.start_data_wait()


def _restore_states(callbacks: list[Any], saved: dict[str, Any]) -> None:
    """In place. The Trainer's own way makes new callbacks, in another order, and brings back `control`."""
    for name, states in saved.items():
        alike = [one for one in callbacks if type(one).__name__ == name and isinstance(one, ExportableState)]
        # Where there are several of a class, each save appends their states.
        latest = states[-len(alike) :] if isinstance(states, list) else [states]
        for callback, state in zip(alike, latest, strict=False):
            for attribute, value in state.get("attributes", {}).items():
                setattr(callback, attribute, value)


def _metrics_in(logs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if name not in _NOT_METRICS}


def _best_step(state: Any) -> int | None:
    """That of the best checkpoint. `best_global_step` may be one at which nothing was saved."""
    step = (state.best_model_checkpoint or "").rpartition("-")[2]
    return int(step) if step.isdigit() else None


def _refuse_unloadable(folder: Path) -> None:
    for file in (folder / name for name in _PICKLES):
        if file.is_file() and (unknown := get_unsafe_globals_in_checkpoint(file)):
            raise safe_load.refusal_error(f"the state of the {file.stem} holds {', '.join(sorted(unknown))}")


def _is_over(state: Any, control: Any) -> bool:
    return control.should_training_stop or state.global_step >= state.max_steps


def _tokenizer_of(trainer: Any) -> Any:
    """Or its processor of pictures or sound. The Trainer's own save looks in the same places."""
    given = trainer.processing_class
    return getattr(trainer.data_collator, "tokenizer", None) if given is None else given


def _is_sharded(trainer: Any) -> bool:
    has_shards = any(hasattr(weight, "device_mesh") for weight in trainer.model.parameters())
    return trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or has_shards
