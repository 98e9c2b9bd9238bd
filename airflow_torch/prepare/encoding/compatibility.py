"""Compares today's features with those that an earlier model or dataset was fitted with."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from airflow_torch.prepare.encoding.fitted import (
    RESERVED_IDS,
    Fitted,
    FittedCategorical,
    FittedLabel,
    FittedNumeric,
    FittedTokens,
)
from airflow_torch.prepare.encoding.validation import Settings, subject

_CURE = (
    "Prepare the dataset with PrepareOperator(fitted_from=...) set to that model, which keeps every id, "
    "or leave start_from out."
)
_CHANGED = "fitted_from cannot make up for that: define the feature as it was, or leave start_from out."


class Growth(NamedTuple):
    """The number of ids of one vocabulary or class list."""

    feature: str
    column: str
    before: int
    after: int


def counterparts(earlier: Mapping[str, Fitted], today: Mapping[str, Fitted | Settings]) -> dict[str, Fitted]:
    """By today's names. A new name stands for one that is gone, if it has its kind and one of its columns."""
    gone = [old for name, old in earlier.items() if name not in today]
    found = {}
    for name, new in today.items():
        renamed = (old for old in gone if old.kind == new.kind and set(old.columns) & set(new.columns))
        if old := earlier.get(name) or next(renamed, None):
            found[name] = old
    return found


def vocabularies(fitted: Fitted) -> list[list[Any]]:
    """The values of each column in the order of their ids, where it has such."""
    match fitted:
        case FittedCategorical():
            return fitted.vocabularies
        case FittedLabel():
            return [fitted.classes]
        case FittedTokens() if fitted.vocabulary is not None:
            return [fitted.vocabulary]
    return []


def vocabulary_of(fitted: Fitted | None, column: str) -> list[Any]:
    """Empty if it has none for that column."""
    return dict(zip(fitted.columns, vocabularies(fitted), strict=False)).get(column, []) if fitted else []


def scale_of(fitted: Fitted | None, column: str) -> tuple[list[float], list[float]]:
    """The means and the spreads. Empty if it has none for that column."""
    if not isinstance(fitted, FittedNumeric) or column not in fitted.columns:
        return [], []
    index = fitted.columns.index(column)
    part = slice(sum(fitted.widths[:index]), sum(fitted.widths[: index + 1]))
    return fitted.mean[part], fitted.std[part]


def changed_meanings(earlier: Mapping[str, Fitted], today: Mapping[str, Fitted]) -> Iterator[str]:
    """Each way in which weights that were trained on `earlier` would misread `today`, with its cure."""
    for name, old in counterparts(earlier, today).items():
        new = today[name]
        if _kind(old) != _kind(new):
            if vocabularies(old) or vocabularies(new):
                yield f"Feature {name!r} was {_kind(old)} and is now {_kind(new)}. {_CHANGED}"
        elif isinstance(old, FittedNumeric | FittedCategorical) and _shared(old.columns, new.columns) < min(
            len(old.columns), len(new.columns)
        ):
            yield f"Feature {name!r} had the columns {old.columns} and now has {new.columns}. {_CHANGED}"
        else:
            first = 0 if isinstance(old, FittedLabel) else RESERVED_IDS
            for column, before, after in zip(new.columns, vocabularies(old), vocabularies(new), strict=False):
                # The values are not shown, since they may be personal data.
                if (shared := _shared(before, after)) < len(before):
                    now = "another value" if shared < len(after) else "no value"
                    cure = _CURE if column in old.columns else f"It read {old.columns[0]!r}. {_CHANGED}"
                    yield f"{subject(name, column)}: id {first + shared} now stands for {now}. {cure}"


def growths(earlier: Mapping[str, Fitted], today: Mapping[str, Fitted]) -> list[Growth]:
    """Of every column with ids, also where nothing was added."""
    return [
        Growth(name, *sizes)
        for name, old in counterparts(earlier, today).items()
        for sizes in zip(today[name].columns, _sizes(old), _sizes(today[name]), strict=False)
    ]


def _sizes(fitted: Fitted) -> list[int]:
    match fitted:
        case FittedCategorical():
            return fitted.cardinalities
        case FittedLabel():
            return [fitted.num_classes]
        case FittedTokens():
            return [fitted.vocab_size]
    return []


def _kind(fitted: Fitted) -> str:
    has_given_ids = isinstance(fitted, FittedTokens) and fitted.vocabulary is None
    return fitted.kind.title() + (" of given ids" if has_given_ids else "")


def _shared(one: list[Any], other: list[Any]) -> int:
    """How many items both begin with."""
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
