"""The exact mean of a metric over every row of a split, on all ranks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.loader import Batch
from airflow_torch.training.distributed import DistributedContext


@contextmanager
def eval_mode(models: Iterable[nn.Module]) -> Iterator[None]:
    """No gradients and no dropout. Afterwards each module is in the mode that it had."""
    modes = {module: module.training for model in models for module in model.modules()}
    for model in models:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def mean_over_rows(
    batches: Iterable[Batch], metric: Callable[[Batch], Any], context: DistributedContext
) -> Any:
    sums: dict[str | None, Any] = {}
    counts: dict[str | None, int] = {}
    for batch in batches:
        rows = _count_rows(batch)
        answer = metric(batch)
        for name, value in answer.items() if isinstance(answer, Mapping) else [(None, answer)]:
            sums[name] = sums.get(name, 0) + _batch_mean(value, rows) * rows
            counts[name] = counts.get(name, 0) + rows
    ranks = context.all_gather_object({name: (float(total), counts[name]) for name, total in sums.items()})
    means = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        totals, rows_seen = zip(*(rank[name] for rank in ranks if name in rank), strict=True)
        means[name] = sum(totals) / sum(rows_seen)
    return means.get(None, means)


def _count_rows(batch: Any) -> int:
    """Of its first column. A loader's transform may have put that in a tuple, or in a further mapping."""
    if isinstance(batch, Mapping):
        first = next(iter(batch.values()))
        return len(first) if isinstance(first, list) else _count_rows(first)
    return _count_rows(batch[0]) if isinstance(batch, tuple) else len(batch)


def _batch_mean(value: Any, rows: int) -> torch.Tensor:
    if value is not None:
        tensor = torch.as_tensor(value, dtype=torch.float64)
        if tensor.numel() == 1 or len(tensor) == rows:
            return tensor.mean()
    raise ConfigurationError(
        "The function given to evaluate must return the batch's mean, a value for each row, or a dict of "
        f"those. For {rows} rows it returned "
        f"{'None' if value is None else f'the shape {tuple(tensor.shape)}'}."
    )
