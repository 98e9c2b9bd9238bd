"""Compares today's features with those that an earlier model or dataset was fitted with."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from airflow_torch.prepare.encoding.fitted import FeatureConfig, Fitted, column_title

_ADVICE = (
    "Prepare the dataset with PrepareOperator(fitted_from=...) set to that model, which keeps every id, "
    "or leave start_from out."
)
_CHANGED = "fitted_from cannot make up for that: define the feature as it was, or leave start_from out."


class VocabularyGrowth(NamedTuple):
    """The number of ids of one vocabulary or class list, in the earlier model and today."""

    feature: str
    column: str
    before: int
    after: int


def match_features(
    earlier: Mapping[str, Fitted], today: Mapping[str, Fitted | FeatureConfig]
) -> dict[str, Fitted]:
    """By today's names. A new name stands for one that is gone, if it has its kind and one of its columns."""
    gone = [old for name, old in earlier.items() if name not in today]
    found = {}
    for name, new in today.items():
        renamed = (old for old in gone if old.kind == new.kind and set(old.columns) & set(new.columns))
        if old := earlier.get(name) or next(renamed, None):
            found[name] = old
    return found


def changed_meanings(earlier: Mapping[str, Fitted], today: Mapping[str, Fitted]) -> Iterator[str]:
    """Each way in which weights that were trained on `earlier` would misread `today`, with its advice."""
    for name, old in match_features(earlier, today).items():
        if (new := today[name]) == old:  # which spares every rank the parsing of two tokenizers
            continue
        old_values, new_values = old.values_by_id(), new.values_by_id()
        fewest = min(len(old.columns), len(new.columns))
        if (was := old.describe_kind()) != new.describe_kind():
            if old_values or new_values:
                yield f"Feature {name!r} was {was} and is now {new.describe_kind()}. {_CHANGED}"
        elif old.stacks_columns and _common_prefix(old.columns, new.columns) < fewest:
            yield f"Feature {name!r} had the columns {old.columns} and now has {new.columns}. {_CHANGED}"
        else:
            for column, before, after in zip(new.columns, old_values, new_values, strict=False):
                # The values are not shown, since they may be personal data.
                if (shared := _common_prefix(before, after)) < len(before):
                    now = "another value" if shared < len(after) else "no value"
                    advice = _ADVICE if column in old.columns else f"It read {old.columns[0]!r}. {_CHANGED}"
                    title = column_title(name, column)
                    yield f"{title}: id {old.first_id + shared} now stands for {now}. {advice}"


def vocabulary_growths(earlier: Mapping[str, Fitted], today: Mapping[str, Fitted]) -> list[VocabularyGrowth]:
    """Of every column with ids, also where nothing was added."""
    return [
        VocabularyGrowth(name, *sizes)
        for name, old in match_features(earlier, today).items()
        for sizes in zip(today[name].columns, old.id_counts(), today[name].id_counts(), strict=False)
    ]


def _common_prefix(one: list[Any], other: list[Any]) -> int:
    """How many items both begin with."""
    differing = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
