"""Teaches one Hugging Face Trainer to take a Loader as a dataset."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import default_data_collator

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.loader import Loader
from airflow_torch.training.integrations.hf_batches import Batches, Collator

_WORKER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context")


def accept_loaders(trainer: Any) -> None:
    """Any other dataset goes the Trainer's own way."""
    replacements: dict[str, Callable[..., Any]] = {
        "_get_dataloader": _dataloader,
        "get_resumed_dataloader": _resumed_dataloader,
        "evaluation_loop": _evaluation_loop,
    }
    for name, ours in replacements.items():
        if hasattr(trainer, name):  # where one is missing, the loader refuses Accelerate
            setattr(trainer, name, partial(ours, trainer, getattr(trainer, name)))


@contextmanager
def overriding(target: object, **values: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)


def _dataloader(trainer: Any, usual: Callable[..., Any], dataset: Any, *rest: Any, **named: Any) -> Any:
    if not isinstance(dataset, Loader):
        return usual(dataset, *rest, **named)
    args, collator = trainer.args, trainer.data_collator
    trainer._set_signature_columns_if_needed()
    columns = trainer._signature_columns if args.remove_unused_columns else None
    options = {name: getattr(args, f"dataloader_{name}", None) for name in _WORKER_OPTIONS}
    return Batches(
        dataset, Collator(None if collator is default_data_collator else collator, columns), **options
    )


def _resumed_dataloader(_: Any, usual: Callable[..., Any], dataloader: Any, num_batches: int) -> Any:
    return (
        dataloader.skipping(num_batches)
        if isinstance(dataloader, Batches)
        else usual(dataloader, num_batches)
    )


def _evaluation_loop(
    trainer: Any, usual: Callable[..., Any], dataloader: Any, *rest: Any, **named: Any
) -> Any:
    if not isinstance(dataloader, Batches):
        return usual(dataloader, *rest, **named)
    if trainer.args.batch_eval_metrics:
        raise ConfigurationError("batch_eval_metrics does not work with a Loader. Leave it out.")
    dataloader.set_epoch(0)
    # The loop repeats a batch's loss that many times, and the gather keeps one for each row.
    with (
        overriding(trainer.args, per_device_eval_batch_size=dataloader.most_rows),
        overriding(trainer, gather_function=partial(dataloader.gather, trainer.accelerator)),
    ):
        return usual(dataloader, *rest, **named)
