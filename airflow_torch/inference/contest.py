"""Scores models on the same rows, each encoded as in its own training."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from airflow_torch.datasets.columns.fields import has_field, is_list, values_of
from airflow_torch.datasets.columns.lists import decoded, split_lists
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.inference.batch_fields import BatchField, batch_fields, needed_columns
from airflow_torch.inference.batches import BatchBuilder, InferenceBatch, rebatch
from airflow_torch.inference.building import call_user
from airflow_torch.inference.config import ScoringConfig, load_checked_inputs
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.predictor import Predictor
from airflow_torch.inference.report import ScoringReport
from airflow_torch.prepare.chunks import Chunk
from airflow_torch.prepare.encoding.kinds.image import BrokenPictureError
from airflow_torch.prepare.encoding.kinds.label import FittedLabel
from airflow_torch.prepare.encoding.vocabulary import as_categories
from airflow_torch.prepare.transform import Transform

log = logging.getLogger(__name__)


class Contestant(NamedTuple):
    config: ScoringConfig
    inputs: ModelInputs

    @classmethod
    def of(cls, config: ScoringConfig, functions: Sequence[Any], kwargs: Any) -> "Contestant":
        """With that one of the transforms which the model was prepared with, or else its stored one."""
        inputs = ModelInputs.read_beside(config.model) or ModelInputs()
        if inputs.schema is None and functions:  # it has no record of its dataset
            config = replace(config, transform=Transform.from_arguments(functions[0], kwargs))
        elif inputs.transform and not functions:
            config = replace(config, stored_transform_kwargs=kwargs or {})  # a secret is never stored
        elif inputs.transform:
            config = replace(config, transform=_own_transform(inputs, functions, kwargs))
        config = config.with_stored_code(["build", "transform"])
        if inputs.transform and not config.has_transform:
            raise ConfigurationError(
                f"The model was trained on rows that went through the transform {inputs.transform}. Pass "
                "that as transform, or in a list of transforms, from which each model takes its own by name."
            )
        return cls(config, load_checked_inputs(config))

    @property
    def labels(self) -> list[BatchField]:
        return [field for field in batch_fields(self.inputs) if isinstance(field.fitted, FittedLabel)]


def _own_transform(inputs: ModelInputs, functions: Sequence[Any], kwargs: Any) -> Transform | None:
    for function in functions:
        if (plain := Transform(function, {})).name == inputs.transform:
            has_none = plain.kwargs_digest == inputs.transform_kwargs_digest
            if own := Transform.from_arguments(function, {} if has_none else kwargs):
                return own
    return None


class Score(NamedTuple):
    value: float | None  # None if it is not finite
    rows: int


@dataclass(frozen=True)
class Contest:
    dataset: Dataset  # before any prepare
    split: str
    function: Callable[..., Any]
    kwargs: Mapping[str, Any] = field(repr=False)
    device: torch.device
    check_stop: Callable[[], None]

    def score(self, contestant: Contestant, rival: Contestant | None) -> Score:
        """The mean over the rows. Those of a class that either model has no id for are left out."""
        predictor = Predictor(contestant.config, self.device, inputs=contestant.inputs)
        model, builder = predictor.model, predictor.make_batch
        labels = [*contestant.labels, *(rival.labels if rival else ())]
        total, count, offered = 0.0, 0, 0
        torch.manual_seed(0)  # a score that draws at random, as for masks, draws the same for both
        for rows in rebatch(self._rows(predictor, contestant.inputs), predictor.config.batch_size):
            self.check_stop()
            offered += rows.num_rows
            batch, size = _encode(builder, _with_known_classes(rows, labels))
            if size:
                with torch.inference_mode():
                    total += size * _as_number(call_user("score", self.function, model, batch, **self.kwargs))
                count += size
        if count < offered:
            log.warning(
                "%d of %d rows are left out, for a class that one of the models lacks or a broken picture.",
                *(offered - count, offered),
            )
        if not count:
            raise DataError(
                f"The split {self.split!r} of {self.dataset.uri} has no rows to score a model on."
            )
        return Score(total / count if math.isfinite(total) else None, count)

    def _rows(self, predictor: Predictor, inputs: ModelInputs) -> Iterator[pa.RecordBatch]:
        """Unlike rows to predict on, these may be dropped or multiplied by the transform."""
        config, names = predictor.config, self.dataset.schema.names
        wanted = needed_columns(config, inputs)
        # With none of them there, the error is to name those that are.
        columns = [name for name in names if wanted is None or name in wanted] or names
        chunks = (Chunk.of_shard(self.split, 0, reader) for reader in self.dataset.readers(self.split))
        batches = (batch for chunk in chunks for batch in chunk.batches(columns))
        if config.files:
            config.files.schema_after(self.dataset.schema)
        rows = map(predictor.raw_rows.conform, config.files.with_files(batches) if config.files else batches)
        return config.transform.map_batches(rows) if config.transform else rows


@contextmanager
def scoring_device(has_gpu: bool, holder: str, should_stop: Callable[[], bool]) -> Iterator[torch.device]:
    if not has_gpu:
        yield torch.device("cpu")
        return
    from airflow_torch.gpu.lease import lease_gpus
    from airflow_torch.inference.devices import cuda_device

    with lease_gpus(1, None, holder=holder, should_stop=should_stop, on_wait=log.info) as lease:
        torch.cuda.set_device(device := cuda_device(lease.devices[0]))
        yield device


def _with_known_classes(rows: pa.RecordBatch, labels: list[BatchField]) -> pa.RecordBatch:
    for label in labels:
        if isinstance(label.fitted, FittedLabel) and has_field(
            rows.schema, column := label.fitted.columns[0]
        ):
            values = decoded(values_of(rows, column))
            lengths, items = (
                split_lists(values) if is_list(values.type) else (np.ones(len(values), int), values)
            )
            # A null stays, for the encoder to refuse.
            is_unknown = label.fitted.ids.look_up(as_categories(items), unknown=-1, null=0) < 0
            owners = np.repeat(np.arange(rows.num_rows), lengths)[is_unknown]
            rows = rows.filter(pa.array(~np.isin(np.arange(rows.num_rows), owners)))
    return rows


def _encode(builder: BatchBuilder, rows: pa.RecordBatch) -> tuple[InferenceBatch | None, int]:
    """Without the broken pictures, which prepare has set aside too."""
    while rows.num_rows:
        try:
            return builder(rows, ScoringReport()), rows.num_rows
        except BrokenPictureError as error:
            rows = rows.filter(pa.array(np.arange(rows.num_rows) != error.row))
    return None, 0


def _as_number(result: Any) -> float:
    is_array = isinstance(result, torch.Tensor | np.ndarray)
    if is_array and math.prod(result.shape) == 1:
        return float(result.item())
    if isinstance(result, int | float | np.number):
        return float(result)
    found = f"values of shape {tuple(result.shape)}" if is_array else f"{result!r:.100}"
    raise ConfigurationError(f"score must return one number, the mean over its batch, and gave {found}.")
