"""A Loader's batches, as the Hugging Face Trainer wants them, without Accelerate dividing them again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorForLanguageModeling, DataCollatorWithPadding

from airflow_torch.datasets.columns.to_numpy import LENGTHS_SUFFIX
from airflow_torch.loading.loader import Batch, Loader
from airflow_torch.rank.torch_internals import tree_map_only
from airflow_torch.training.integrations.callback_run import rows_in

_LENGTHS, _POSITIONS = "input_ids" + LENGTHS_SUFFIX, "input_ids_positions"


@dataclass
class Collator:
    """`of_rows` is the Trainer's collator, or None for its default, which would only stack the rows again."""

    of_rows: Callable[[list[Batch]], Any] | None
    columns: list[str] | None  # those that the model takes; None for all

    def __call__(self, batch: Batch) -> Any:
        names = [name for name in batch if self.columns is None or name in self.columns]
        is_packed = _POSITIONS in batch and _LENGTHS not in batch
        if self.of_rows is None or (is_packed and _only_pads(self.of_rows)):
            inputs = {"labels" if name in ("label", "label_ids") else name: batch[name] for name in names}
            if (lengths := batch.get(_LENGTHS)) is not None and "attention_mask" in (self.columns or ()):
                places = torch.arange(batch["input_ids"].shape[1], device=lengths.device)
                inputs.setdefault("attention_mask", (places < lengths[:, None]).long())
            if is_packed:
                inputs.setdefault("labels", batch["input_ids"].masked_fill(batch[_POSITIONS] == 0, -100))
        else:
            columns = [_strip_padding(batch[name], batch.get(name + LENGTHS_SUFFIX)) for name in names]
            inputs = self.of_rows([dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)])
        if is_packed and (self.columns is None or "position_ids" in self.columns):
            # With a mask, the documents of a row would attend to each other.
            inputs = {name: one for name, one in inputs.items() if name not in ("attention_mask", _POSITIONS)}
            inputs.setdefault("position_ids", batch[_POSITIONS])
        return inputs


def _only_pads(collator: Any) -> bool:
    """The causal one also leaves the padding token out of the loss, and that is often the end token."""
    is_causal = type(collator) is DataCollatorForLanguageModeling and not collator.mlm
    return is_causal or type(collator) is DataCollatorWithPadding


def _strip_padding(column: torch.Tensor, lengths: torch.Tensor | None) -> list[torch.Tensor]:
    if lengths is None:
        return list(column)
    return [row[:length] for row, length in zip(column, lengths.tolist(), strict=True)]


class TrainerBatches:
    def __init__(self, loader: Loader, collator: Collator, **options: Any) -> None:
        """`options` go to the DataLoader."""
        self.dataset = range(loader.rows)  # the Trainer counts examples by its length
        self.max_rows = 2 * -(-loader.rows // len(loader))  # no batch has more
        self._loader = loader
        self._batches = DataLoader(loader, batch_size=None, **{"collate_fn": collator, **options})
        self._skipped = 0
        self._rows = 0  # in the latest batch

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:
            self._rows = rows_in(batch)
            yield batch

    def skip_batches(self, batches: int) -> "TrainerBatches":
        """For the epoch that is named next."""
        self._skipped = batches
        return self

    def set_epoch(self, epoch: int) -> None:
        skipped, self._skipped = self._skipped, 0
        self._loader.set_epoch(epoch, skipped)

    def gather(self, accelerator: Any, outputs: Any) -> Any:
        """The latest batch's outputs from all ranks, whose batches may differ in size."""
        counts = accelerator.gather(torch.tensor([self._rows], device=accelerator.device)).tolist()

        def joined(tensor: torch.Tensor) -> torch.Tensor:
            padded = tensor.new_zeros((max(counts), *tensor.shape[1:]))
            padded[: self._rows] = tensor[: self._rows]
            parts = accelerator.gather(padded).chunk(len(counts))
            return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

        return tree_map_only(torch.Tensor, joined, outputs)
