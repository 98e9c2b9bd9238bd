"""A loaded model, and the way from raw rows through it to predictions. Services and operators share it."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import pyarrow as pa
import torch

from airflow_torch.errors import AirflowTorchError, ConfigurationError, DataError, UserCodeError
from airflow_torch.inference.batches import BatchBuilder, InferenceBatch, rebatch
from airflow_torch.inference.building import build_module, call_user
from airflow_torch.inference.config import ScoringConfig, load_checked_inputs
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.outputs import output_columns
from airflow_torch.inference.raw_rows import RawRows
from airflow_torch.inference.report import ScoringReport, check_same_outputs
from airflow_torch.inference.wrapping import unwrap
from airflow_torch.prepare.bad_rows import without_secrets
from airflow_torch.prepare.encoding.fitted import load_features
from airflow_torch.prepare.encoding.row_errors import RowError, find_bad_row
from airflow_torch.prepare.transform import Transform
from airflow_torch.settings.arguments import as_int
from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import find_model

# The keys travel under names of their own, since prefetch_files may fill a key's column with bytes.
_KEY = "__airflow_torch_key_{}"
_MOST_KEYS_SHOWN = 10
_MOST_TRIED_SINGLY = 64
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)

_NameRow = Callable[[int], str]  # from a row's place in its batch to the subject of a sentence


def load_predictor(
    model: Any,
    *,
    build: Callable[..., Any] | None = None,
    device: str | torch.device | None = None,
    storage_options: Mapping[str, Any] | None = None,
    build_kwargs: Mapping[str, Any] | None = None,
    predict: Callable[..., Any] | None = None,
    predict_kwargs: Mapping[str, Any] | None = None,
    transform: Callable[..., Any] | None = None,
    transform_kwargs: Mapping[str, Any] | None = None,
    batch_size: int = 1024,
) -> "Predictor":
    """Load a saved model, to score raw rows with no Airflow and no Spark.

    This runs the code that is stored with the model, so load only one that you trust, or pass `build`.

    :param model: a training task's result, its `model_uri`, or the model's folder
    :param build: a function from the fitted features to the `nn.Module`. With it, none of the stored code is
        run, so a stored `transform` or `predict` must be passed too
    :param device: where the model runs, such as "cuda"; by default the CPU
    :param storage_options: passed to fsspec
    :param build_kwargs: keyword arguments for `build`, or to lay over the stored ones
    :param predict: as PredictOperator's; by default the stored one, if any
    :param predict_kwargs: keyword arguments for `predict`, or to lay over the stored ones
    :param transform: as PredictOperator's; by default the stored one, if any
    :param transform_kwargs: keyword arguments for `transform`, the same as in training
    :param batch_size: the most rows that the model gets at once
    """
    config = ScoringConfig.from_arguments(
        find_model("model", model, partial(Location.parse, options=storage_options)),
        {"build": build, "predict": predict, "transform": transform, "build_kwargs": build_kwargs}
        | {"predict_kwargs": predict_kwargs, "transform_kwargs": transform_kwargs},
        batch_size=as_int("batch_size", batch_size, minimum=1),
    )
    if build is None:
        config = config.with_stored_code()
    elif lacking := config.lacking():
        names = " and ".join(f"the {role} {function.name}" for role, function in lacking.items())
        raise ConfigurationError(
            f"The model needs {names}, and with build none of its stored code is run. Pass "
            f"{' and '.join(lacking)} too, or leave build out if you trust the model."
        )
    return Predictor(config, _as_device(device), inputs=load_checked_inputs(config))


class Predictor:
    """What `load_predictor` returns. Threads may share one.

    `model` is the module, in evaluation mode, and `features` holds the fitted features by name.
    """

    def __init__(
        self,
        config: ScoringConfig,
        device: torch.device,
        unread: Sequence[str] = (),  # the source's columns that are not among the rows
        inputs: ModelInputs | None = None,
    ) -> None:
        inputs = inputs or ModelInputs.read_beside(config.model) or ModelInputs()
        self.config = config = config.loaded(inputs)
        self.features = load_features(inputs.features)
        self.model = build_module(config, inputs, device)
        self.raw_rows = RawRows(inputs, config.transform)
        self.make_batch = BatchBuilder(inputs, device, unread)
        parameters = inspect.signature(unwrap(self.model).forward).parameters.values()
        self._is_required = {one.name: one.default is one.empty for one in parameters if one.kind in _NAMED}
        self._options = [name for name, is_required in self._is_required.items() if not is_required]
        size = config.batch_size
        # A transform or a file may make a row any size.
        self._rows_at_once = size if config.transform or config.files else self.make_batch.rows_at_once(size)
        # The user's code may keep state, as a cache or a tokenizer's settings, so threads take turns in it.
        self._transform_lock, self._model_lock = threading.Lock(), threading.Lock()

    def predict(self, rows: Any) -> pa.Table:
        """A row of outputs for each of these, in their order.

        :param rows: a list of dicts, in which an absent key is a null; a pandas frame; or an Arrow table
        """
        with _naming_rows(partial(_by_number, 0)):
            read = self.raw_rows.read(rows)
        report, scored = ScoringReport(), list[pa.RecordBatch]()
        for number, piece in enumerate(rebatch(read, self._rows_at_once)):
            for _, outputs in self._outputs(piece, report, partial(_by_number, number * self._rows_at_once)):
                scored.append(pa.record_batch(outputs))
                check_same_outputs(scored[0].schema, scored[-1].schema)
        return pa.Table.from_batches(scored) if scored else pa.table({})

    def encode(self, rows: Any) -> dict[str, torch.Tensor]:
        """All the rows as one batch on the model's device, as the loader gave them in training.

        :param rows: as for `predict`
        """
        with _naming_rows(name_row := partial(_by_number, 0)):
            read = self.raw_rows.read(rows)
        if not read:
            raise DataError("There are no rows to encode. Pass at least one.")
        return self._encode(pa.concat_batches(read), ScoringReport(), name_row)

    def score(
        self, batches: Iterable[pa.RecordBatch], keys: Sequence[str], report: ScoringReport
    ) -> Iterator[pa.RecordBatch]:
        """For PredictOperator: the keys and the outputs of each row, in order, and in one schema."""
        key_aliases = [_KEY.format(index) for index in range(len(keys))]
        schema: pa.Schema | None = None
        for rows in rebatch(self._with_files(batches, keys, key_aliases), self._rows_at_once):
            key_values = rows.select(key_aliases).rename_columns(list(keys))
            with _naming_rows(name_row := partial(_by_keys, key_values)):
                rows = self.raw_rows.conform(rows.drop_columns(key_aliases))
            for part, outputs in self._outputs(rows, report, name_row):
                scored = pa.record_batch([*key_values[part].columns, *outputs.values()], [*keys, *outputs])
                if schema is None:
                    _check_names((schema := scored.schema).names)
                check_same_outputs(schema, scored.schema)
                yield scored

    def _with_files(
        self, batches: Iterable[pa.RecordBatch], keys: Sequence[str], key_aliases: list[str]
    ) -> Iterator[pa.RecordBatch]:
        files = self.config.files

        def with_aliases(rows: pa.RecordBatch) -> pa.RecordBatch:
            if files:
                files.schema_after(rows.schema)
            return pa.record_batch(
                [*rows.columns, *map(rows.column, keys)], [*rows.schema.names, *key_aliases]
            )

        return files.with_files(map(with_aliases, batches)) if files else map(with_aliases, batches)

    def _encode(self, rows: pa.RecordBatch, report: ScoringReport, name_row: _NameRow) -> InferenceBatch:
        if transform := self.config.transform:
            with self._transform_lock:
                rows = _transformed(transform, rows, name_row)
        with _naming_rows(name_row):
            batch = self.make_batch(rows, report)
        batch.options = self._options
        return batch

    def _outputs(
        self, rows: pa.RecordBatch, report: ScoringReport, name_row: _NameRow
    ) -> Iterator[tuple[slice, dict[str, pa.Array]]]:
        """Those of each batch, with its place among the rows."""
        count, size = rows.num_rows, self.config.batch_size
        encoded = self._encode(rows, report, name_row)
        for start in range(0, count, size):
            stop = min(start + size, count)
            with self._model_lock, torch.inference_mode():
                result = self._call_model(encoded if count <= size else encoded.part(start, stop))
                outputs = output_columns(result, stop - start, report)
            yield slice(start, stop), outputs

    def _call_model(self, batch: InferenceBatch) -> Any:
        if predict := self.config.predict:
            return call_user("predict", predict, self.model, batch, **self.config.predict_kwargs)
        return call_user("With no predict to say how to call it, the model", self._forward, batch)

    def _forward(self, batch: InferenceBatch) -> Any:
        """By name where `forward` names entries, else with the whole batch."""
        known = {name for name in self._is_required if name in batch or batch.why_left_out(name)}
        known -= self.make_batch.labels
        names = [name for name, is_required in self._is_required.items() if is_required or name in known]
        required = [name for name in names if self._is_required[name]]
        if not names or (len(required) == 1 and required[0] not in known):
            return self.model(batch)
        if unclear := [name for name in names if name not in required and name in batch.columns]:
            raise ConfigurationError(
                f"The model's forward takes {unclear[0]!r} as an option, and nothing tells whether that "
                "column is an input or a target. Pass predict, a function that calls the model on a batch. "
                f"{batch.why_left_out(unclear[0]) or ''}".rstrip()
            )
        return self.model(**{name: batch[name] for name in names})


def _transformed(transform: Transform, rows: pa.RecordBatch, name_row: _NameRow) -> pa.RecordBatch:
    try:
        result = (call := partial(_try_without_empty_columns, transform))(rows)
    except (UserCodeError, DataError) as error:
        if (row := find_bad_row(call, rows)) is None:
            raise
        raise type(error)(f"{name_row(row)} cannot be scored. {error}") from None
    if result.num_rows != rows.num_rows:
        raise ConfigurationError(
            f"Each row gets one prediction, and the transform {transform.name} made {result.num_rows} "
            f"rows of {rows.num_rows}. Keep the rows and their order; drop or add rows in refine."
        )
    return result


def _try_without_empty_columns(transform: Transform, rows: pa.RecordBatch) -> pa.RecordBatch:
    """An absent label comes as nulls. A transform that is ready only for its absence fails, or drops rows."""
    try:
        result = transform(rows)
    except (UserCodeError, DataError) as error:
        if (retried := _without_empty_columns(transform, rows)) is not None:
            return retried
        empty = _empty_columns(rows)
        hint = f"\nThe columns {empty[:20]} have no value, and may be the cause." if empty else ""
        raise type(error)(f"{error}{hint}") from None
    retried = _without_empty_columns(transform, rows) if result.num_rows < rows.num_rows else None
    return result if retried is None else retried


def _without_empty_columns(transform: Transform, rows: pa.RecordBatch) -> pa.RecordBatch | None:
    """Without all of them, or else without one, since in a few rows an input may be empty too."""
    empty = _empty_columns(rows)
    singly = [[name] for name in empty] if 1 < len(empty) <= _MOST_TRIED_SINGLY else []
    for names in filter(None, [empty, *singly]):
        with suppress(AirflowTorchError):
            if (result := transform(rows.drop_columns(names))).num_rows == rows.num_rows:
                return result
    return None


def _empty_columns(rows: pa.RecordBatch) -> list[str]:
    return [name for name in rows.schema.names if rows[name].null_count == rows.num_rows]


@contextmanager
def _naming_rows(name_row: _NameRow) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise DataError(f"{name_row(error.row)} cannot be scored. {error}") from None


def _by_number(first: int, row: int) -> str:
    return f"Row {first + row}"


def _by_keys(keys: pa.RecordBatch, row: int) -> str:
    values = {name: keys[name][row].as_py() for name in keys.schema.names[:_MOST_KEYS_SHOWN]}
    shown = (f"{k} {without_secrets(str(v)):.300}" for k, v in values.items() if not isinstance(v, bytes))
    return f"The row with {which}" if (which := ", ".join(shown)) else "A row, which keys would name,"


def _as_device(given: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=given or "cpu").device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ConfigurationError(
            f"device must be one that torch {torch.__version__} can use here, not {given!r} ({error!s:.200})."
        ) from None


def _check_names(names: list[str]) -> None:
    name, uses = Counter(map(str.lower, names)).most_common(1)[0]  # Spark ignores case
    if uses > 1:
        raise ConfigurationError(
            f"An output is named {name!r}, and so is a key or another output. Leave that column out of keys, "
            "or have predict return a dict with another name."
        )
