"""What every kind of feature provides, and how features are checked, stored and loaded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import MISSING, dataclass, fields
from importlib import import_module
from typing import Any, ClassVar, Self

import pyarrow as pa

from airflow_torch import features as user_features
from airflow_torch.datasets.attachments import ATTACHMENT_KEY, Attachment, FeatureStates, attachments_of
from airflow_torch.datasets.columns.fields import prefix_errors
from airflow_torch.datasets.columns.to_numpy import DTYPE_KEY
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.settings.arguments import is_unset
from airflow_torch.storage.format_version import check_format_version
from airflow_torch.storage.location import Location

STATE_VERSION = 1

_KINDS = {name.lower(): getattr(user_features, name) for name in user_features.__all__ if name != "Feature"}


@dataclass(frozen=True)
class FeatureConfig:
    """A user's feature, with its templates rendered and its options checked."""

    kind: str
    columns: list[str]
    options: dict[str, Any]


class ColumnFitter:
    """Gathers statistics of one column of `train`. Each task fills a copy, and the copies are merged.

    A subclass refuses a wrong type in its constructor, which gets the column with no rows.
    """

    needs_rows = True  # False where the type and the options tell all
    output_type: pa.DataType = pa.null()  # only its lists of varying length matter

    def __init__(self, title: str, options: Mapping[str, Any], empty: pa.Array) -> None:
        self.title = title  # for the log
        self.options = options

    def add(self, values: pa.Array) -> None:
        raise NotImplementedError

    def merge(self, other: Self) -> None:
        raise NotImplementedError

    def dump(self) -> dict[str, Any]:
        """What it has gathered, as JSON data and Arrow tables. It is stored with each part of a dataset."""
        raise NotImplementedError

    def restore(self, state: Mapping[str, Any]) -> None:
        """Fill an empty fitter with what `dump` gave."""
        raise NotImplementedError

    def spill(self, folder: Location) -> None:
        """Move to a file whatever is too large to go back as a task's result."""

    def start_recount(self) -> bool:
        """Whether a second pass over the column is needed. If so, be ready for it."""
        return False


@dataclass(frozen=True)
class Fitted(ABC):
    """What a feature learned from `train`. A loader's `.features` holds these.

    The fields are the stored form, so they hold JSON data, and one that is added later needs a default.
    """

    kind: ClassVar[str]
    option_checks: ClassVar[Mapping[str, Callable[[str, Any], Any]]]  # each takes the name and the value
    fitter: ClassVar[type[ColumnFitter]]
    holds_ids: ClassVar[bool] = False  # ids are stored narrow, and loaded as int64
    first_id: ClassVar[int] = 0  # of a vocabulary's first value
    stacks_columns: ClassVar[bool] = False  # if so, a model knows each column by its position

    columns: list[str]

    @classmethod
    def starting_point(cls, feature: FeatureConfig, earlier: Self | None) -> Self | None:
        """The `earlier` that `fit` gets, with whatever the options name fetched. The reuse key covers it."""
        return earlier

    @classmethod
    @abstractmethod
    def fit(cls, fitters: list[Any], columns: list[str], earlier: Self | None) -> Self:
        """From a fitter for each column. `earlier` is the feature whose scales and ids are kept."""

    @abstractmethod
    def encode(self, name: str, batch: pa.RecordBatch) -> pa.Array:
        """The feature's packed column. `name` is for errors."""

    @property
    def field_metadata(self) -> dict[bytes, bytes] | None:
        """Tells the loader what to make of the stored column."""
        return {DTYPE_KEY: b"int64"} if self.holds_ids else None

    def coerce(self, values: pa.Array, index: int) -> pa.Array:
        """Column `index` of rows to predict on, which a source may have typed otherwise than in training."""
        return values

    def values_by_id(self) -> list[list[Any]]:
        """Each column's vocabulary, where it has one."""
        return []

    def id_counts(self) -> list[int]:
        """The size of each column's embedding, where it has ids."""
        return [self.first_id + len(values) for values in self.values_by_id()]

    def describe_kind(self) -> str:
        """Two features whose descriptions differ encode the same rows in unrelated ways."""
        return self.kind.title()

    @property
    def attached(self) -> Attachment:
        """Of a kind whose field `attachment` names a file."""
        return vars(self)["_attached"]

    def attach(self, file: Attachment) -> Self:
        vars(self)["_attached"] = file
        return self

    def to_json(self) -> dict[str, Any]:
        state = {part.name: getattr(self, part.name) for part in fields(self)}
        return {"version": STATE_VERSION, "kind": self.kind, **state}


def fitted_class(kind: str) -> type[Fitted]:
    """Imported on first use, so that nobody loads the libraries of a kind that they do not use."""
    name = f"Fitted{_KINDS[kind].__name__}"
    return getattr(import_module(f"{__package__}.kinds.{kind}"), name)


def column_title(name: str, column: str) -> str:
    return f"Feature {name!r}, column {column!r}"


def column_errors(name: str, column: str) -> AbstractContextManager[None]:
    """Names the feature and the column in an error about values."""
    return prefix_errors(column_title(name, column))


def check_features(given: Any) -> dict[str, FeatureConfig]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise ConfigurationError(
            f"features must map names to features, as in {{'x': features.Numeric(['age'])}}, not {given!r}."
        )
    checked = {}
    for name, feature in given.items():
        with prefix_errors(f"Feature {name!r}"):
            checked[name] = _check_feature(feature)
    return checked


def _check_feature(feature: Any) -> FeatureConfig:
    kind = next((kind for kind, cls in _KINDS.items() if isinstance(feature, cls)), None)
    if kind is None:
        *others, last = (name for name in user_features.__all__ if name.lower() in _KINDS)
        raise ConfigurationError(
            f"it must be a {', '.join(others)} or {last}, not {feature!r}. "
            "For another encoding, use transform."
        )
    options = {}
    for name, check in fitted_class(kind).option_checks.items():
        value = getattr(feature, name)
        if is_unset(value) and not hasattr(_KINDS[kind], name):
            raise ConfigurationError(f"{name} is needed, and is {value!r}.")
        options[name] = getattr(_KINDS[kind], name) if is_unset(value) else check(name, value)
    given = feature.columns if "columns" in _KINDS[kind].template_fields else [feature.column]
    columns: list[Any] = list(given) if is_ordered(given) else [given]
    if not columns or not all(isinstance(name, str) for name in columns):
        raise ConfigurationError(f"columns are named by text, and at least one is needed; found {given!r}.")
    return FeatureConfig(kind, columns, options)


def is_ordered(given: Any) -> bool:
    """A set would give other ids in each process."""
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | set | frozenset)


def dump_features(features: Mapping[str, Fitted]) -> dict[str, Any]:
    files = [fitted.attached for fitted in features.values() if hasattr(fitted, ATTACHMENT_KEY)]
    states = {name: fitted.to_json() for name, fitted in features.items()}
    return FeatureStates.of(states, {file.name: file.read() for file in files})


def load_features(state: Mapping[str, Any]) -> dict[str, Fitted]:
    """Read a manifest's `features`."""
    files = attachments_of(state)
    return {name: _load(f"The fitted feature {name!r}", entry, files) for name, entry in state.items()}


def _load(what: str, entry: Any, files: Mapping[str, Attachment]) -> Fitted:
    state = check_format_version(entry, STATE_VERSION, what)
    try:
        cls = fitted_class(state["kind"])
        names = [part.name for part in fields(cls) if part.name in state or part.default is MISSING]
        fitted = cls(**{name: state[name] for name in names})
        file = state.get(ATTACHMENT_KEY)
        return fitted.attach(files.get(file, Attachment(file))) if file else fitted
    except KeyError as error:
        raise DamagedDataError(f"{what} is damaged at {error}. Prepare the dataset again.") from error
