"""A loaded model, and the way from rows through it to predictions."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import torch

from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.inference.batches import BatchBuilder, InferenceBatch, rebatch
from airflow_torch.inference.building import build_module, call_user
from airflow_torch.inference.config import ScoringConfig
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.outputs import output_columns
from airflow_torch.inference.report import ScoringReport, check_same_outputs
from airflow_torch.inference.wrapping import unwrap
from airflow_torch.prepare.bad_rows import without_secrets
from airflow_torch.prepare.encoding.kinds.image import BrokenPictureError

# The keys travel under names of their own, since prefetch_files may fill a key's column with bytes.
_KEY = "__airflow_torch_key_{}"
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Scorer:
    """`unread` names the source's columns that are not among the rows."""

    def __init__(self, job: ScoringConfig, device: torch.device, unread: Sequence[str] = ()) -> None:
        self._job = job
        inputs = ModelInputs.read_beside(job.model) or ModelInputs()
        self._batch_builder = BatchBuilder(inputs, device, unread)
        self._model = build_module(job, inputs, device)
        parameters = inspect.signature(unwrap(self._model).forward).parameters.values()
        self._is_required = {one.name: one.default is one.empty for one in parameters if one.kind in _NAMED}

    def score(
        self, batches: Iterable[pa.RecordBatch], keys: Sequence[str], report: ScoringReport
    ) -> Iterator[pa.RecordBatch]:
        """The keys and the outputs of each row, in order, and in one schema."""
        key_aliases = [_KEY.format(index) for index in range(len(keys))]
        schema: pa.Schema | None = None
        for rows in rebatch(self._with_files(batches, keys, key_aliases), self._job.batch_size):
            try:
                outputs = self._outputs(rows.drop_columns(key_aliases), report)
            except BrokenPictureError as error:
                values = (without_secrets(str(rows[alias][error.row].as_py())) for alias in key_aliases)
                which = ", ".join(f"{key} {value}" for key, value in zip(keys, values, strict=True))
                row = f"The row with {which}" if keys else "A row, which keys would name,"
                raise DataError(f"{row} cannot be scored. {error}") from None
            scored = pa.record_batch([*map(rows.column, key_aliases), *outputs.values()], [*keys, *outputs])
            if schema is None:
                _check_names((schema := scored.schema).names)
            check_same_outputs(schema, scored.schema)
            yield scored

    def _with_files(
        self, batches: Iterable[pa.RecordBatch], keys: Sequence[str], key_aliases: list[str]
    ) -> Iterator[pa.RecordBatch]:
        files = self._job.files

        def with_aliases(rows: pa.RecordBatch) -> pa.RecordBatch:
            if files:
                files.schema_after(rows.schema)
            return pa.record_batch(
                [*rows.columns, *map(rows.column, keys)], [*rows.schema.names, *key_aliases]
            )

        return files.with_files(map(with_aliases, batches)) if files else map(with_aliases, batches)

    def _outputs(self, rows: pa.RecordBatch, report: ScoringReport) -> dict[str, pa.Array]:
        job, count = self._job, rows.num_rows
        if job.transform and (rows := job.transform(rows)).num_rows != count:
            raise ConfigurationError(
                f"Each row gets one prediction, and the transform {job.transform.name} made {rows.num_rows} "
                f"rows of {count}. Keep the rows and their order; drop or add rows in refine."
            )
        batch = self._batch_builder(rows, report)
        batch.options = [name for name, is_required in self._is_required.items() if not is_required]
        with torch.inference_mode():
            if job.predict:
                result = call_user("predict", job.predict, self._model, batch, **job.predict_kwargs)
            else:
                result = call_user("With no predict to say how to call it, the model", self._forward, batch)
            return output_columns(result, count, report)

    def _forward(self, batch: InferenceBatch) -> Any:
        """By name where `forward` names entries, else with the whole batch."""
        known = {name for name in self._is_required if name in batch or batch.why_left_out(name)}
        known -= self._batch_builder.labels
        names = [name for name, is_required in self._is_required.items() if is_required or name in known]
        required = [name for name in names if self._is_required[name]]
        if not names or (len(required) == 1 and required[0] not in known):
            return self._model(batch)
        if unclear := [
            name for name in names if name not in required and name in self._batch_builder.columns
        ]:
            raise ConfigurationError(
                f"The model's forward takes {unclear[0]!r} as an option, and nothing tells whether that "
                "column is an input or a target. Pass predict, a function that calls the model on a batch. "
                f"{batch.why_left_out(unclear[0]) or ''}".rstrip()
            )
        return self._model(**{name: batch[name] for name in names})


def _check_names(names: list[str]) -> None:
    name, uses = Counter(map(str.lower, names)).most_common(1)[0]  # Spark ignores case
    if uses > 1:
        raise ConfigurationError(
            f"An output is named {name!r}, and so is a key or another output. Leave that column out of keys, "
            "or have predict return a dict with another name."
        )
