"""What each feature learned from `train`, and its stored form. A loader's `.features` holds these."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar

from airflow_torch.errors import DamagedDataError
from airflow_torch.prepare.encoding.vocabulary import Ids
from airflow_torch.storage.versions import check_version

STATE_VERSION = 1

NULL_ID = 0  # padding, among tokens
UNKNOWN_ID = 1
RESERVED_IDS = 2


@dataclass(frozen=True)
class Fitted:
    kind: ClassVar[str]

    columns: list[str]

    def to_json(self) -> dict[str, Any]:
        state = {part.name: getattr(self, part.name) for part in fields(self)}
        return {"version": STATE_VERSION, "kind": self.kind, **state}


@dataclass(frozen=True)
class FittedNumeric(Fitted):
    """`mean` and `std` have one entry for each of the `width` outputs. A constant has a `std` of 1."""

    kind = "numeric"

    widths: list[int]  # the outputs of each column: 1, or the length of its lists
    mean: list[float]
    std: list[float]
    standardize: bool

    @property
    def width(self) -> int:
        return sum(self.widths)


@dataclass(frozen=True)
class FittedCategorical(Fitted):
    """In column `c`, the value `vocabularies[c][i]` has the id `i + 2`."""

    kind = "categorical"

    vocabularies: list[list[Any]] = field(repr=False)

    @property
    def cardinalities(self) -> list[int]:
        """The size of each column's embedding, reserved ids included."""
        return [len(vocabulary) + RESERVED_IDS for vocabulary in self.vocabularies]

    @cached_property
    def ids(self) -> list[Ids]:
        return [Ids.of(vocabulary, RESERVED_IDS) for vocabulary in self.vocabularies]


@dataclass(frozen=True)
class FittedLabel(Fitted):
    """`classes[i]` has the id `i`."""

    kind = "label"

    classes: list[Any]

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @cached_property
    def ids(self) -> Ids:
        return Ids.of(self.classes)


@dataclass(frozen=True)
class FittedTokens(Fitted):
    """`vocabulary[i]` has the id `i + 2`. There is no vocabulary where the column held ids already."""

    kind = "tokens"

    vocabulary: list[str] | None = field(repr=False)
    vocab_size: int  # the size of the embedding, reserved ids included
    max_length: int | None
    lowercase: bool

    @cached_property
    def ids(self) -> Ids:
        return Ids.of(self.vocabulary or [], RESERVED_IDS)


@dataclass(frozen=True)
class FittedColumn(Fitted):
    kind = "column"

    dtype: str | None = None
    fill: str | None = None  # as text, because JSON has no NaN or infinity
    size: int | None = None  # of Spark ML vectors


_KINDS: dict[str, type[Fitted]] = {
    cls.kind: cls for cls in (FittedNumeric, FittedCategorical, FittedLabel, FittedTokens, FittedColumn)
}


def dump_features(features: Mapping[str, Fitted]) -> dict[str, Any]:
    return {name: fitted.to_json() for name, fitted in features.items()}


def load_features(state: Mapping[str, Any]) -> dict[str, Fitted]:
    """Read a manifest's `features`."""
    return {name: _load(f"The fitted feature {name!r}", entry) for name, entry in state.items()}


def _load(what: str, entry: Any) -> Fitted:
    state = check_version(entry, STATE_VERSION, what)
    try:
        cls = _KINDS[state["kind"]]
        names = [part.name for part in fields(cls) if part.name in state or part.default is MISSING]
        return cls(**{name: state[name] for name in names})
    except KeyError as error:
        raise DamagedDataError(f"{what} is damaged at {error}. Prepare the dataset again.") from error
