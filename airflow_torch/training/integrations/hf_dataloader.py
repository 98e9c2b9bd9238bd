"""Lets one Hugging Face Trainer take a Loader as a dataset."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import default_data_collator

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.loader import Loader
from airflow_torch.training.integrations import hf_internals
from airflow_torch.training.integrations.hf_batches import Collator, TrainerBatches

_WORKER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context")


def accept_loaders(trainer: Any) -> None:
    """Any other dataset goes the Trainer's own way."""
    replacements: dict[str, Callable[..., Any]] = {
        hf_internals.GET_DATALOADER: _dataloader,
        "get_resumed_dataloader": _resumed_dataloader,
        "evaluation_loop": _evaluation_loop,
    }
    for name, ours in replacements.items():
        if hasattr(trainer, name):  # where one is missing, the loader refuses Accelerate
            hf_internals.wrap_method(trainer, name, ours)


@contextmanager
def override_attributes(target: object, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)


def _dataloader(trainer: Any, original: Callable[..., Any], dataset: Any, *rest: Any, **named: Any) -> Any:
    if not isinstance(dataset, Loader):
        return original(dataset, *rest, **named)
    args, collator = trainer.args, trainer.data_collator
    columns = hf_internals.model_input_names(trainer) if args.remove_unused_columns else None
    options = {name: getattr(args, f"dataloader_{name}", None) for name in _WORKER_OPTIONS}
    return TrainerBatches(
        dataset, Collator(None if collator is default_data_collator else collator, columns), **options
    )


def _resumed_dataloader(_: Any, original: Callable[..., Any], dataloader: Any, num_batches: int) -> Any:
    return (
        dataloader.skip_batches(num_batches)
        if isinstance(dataloader, TrainerBatches)
        else original(dataloader, num_batches)
    )


def _evaluation_loop(
    trainer: Any, original: Callable[..., Any], dataloader: Any, *rest: Any, **named: Any
) -> Any:
    if not isinstance(dataloader, TrainerBatches):
        return original(dataloader, *rest, **named)
    if trainer.args.batch_eval_metrics:
        raise ConfigurationError("batch_eval_metrics does not work with a Loader. Leave it out.")
    dataloader.set_epoch(0)
    # The loop repeats a batch's loss that many times, and the gather keeps one for each row.
    with (
        override_attributes(trainer.args, per_device_eval_batch_size=dataloader.max_rows),
        override_attributes(trainer, gather_function=partial(dataloader.gather, trainer.accelerator)),
    ):
        return original(dataloader, *rest, **named)
