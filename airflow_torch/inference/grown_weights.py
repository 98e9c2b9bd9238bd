"""Which of a model's weights may have more rows, since vocabularies and class lists have grown."""

from collections.abc import Mapping
from itertools import groupby
from operator import attrgetter

from airflow_torch.errors import ConfigurationError
from airflow_torch.prepare.encoding.compatibility import VocabularyGrowth

Shape = tuple[int, ...]


def check_growth(changed: Mapping[str, tuple[Shape, Shape]], growths: list[VocabularyGrowth]) -> None:
    """`changed` has the stored and the present shape of each weight in which they differ."""
    lengths = {(before[0], after[0]) for before, after in changed.values() if before and after}
    explained = {(one.before, one.after) for one in growths if one.after > one.before}
    explained -= _shared_table_growths(growths, lengths)
    for name, (before, after) in changed.items():
        if before[1:] != after[1:] or (*before[:1], *after[:1]) not in explained:
            raise ConfigurationError(_describe_mismatch(name, before, after, growths))


def _shared_table_growths(
    growths: list[VocabularyGrowth], lengths: set[tuple[int, int]]
) -> set[tuple[int, int]]:
    """How one table for all of a feature's columns would grow, which may be as another vocabulary did.

    Its later columns' rows would have to move. There is no such table if each column has grown a weight.
    """
    features = (list(columns) for _, columns in groupby(growths, attrgetter("feature")))
    return {
        (sum(one.before for one in columns), sum(one.after for one in columns))
        for columns in features
        if any(one.after > one.before and (one.before, one.after) not in lengths for one in columns[:-1])
    }


def _describe_mismatch(
    name: str, before: tuple[int, ...], after: tuple[int, ...], growths: list[VocabularyGrowth]
) -> str:
    found = f"The weight {name!r} has the shape {before} in start_from, and {after} in this model."
    sizes = [f"{one.column!r} from {one.before} to {one.after}" for one in growths if one.after > one.before]
    if not sizes:
        return (
            f"{found} Build the same model. If it is sized for another dataset than the task's, make that "
            "loader before run.wrap, or under Lightning give it to fit. If it is new, name it in run.wrap's "
            "new_weights."
        )
    return (
        f"{found} Only a first dimension may grow, and just as the ids of one column did: "
        f"{', '.join(sizes[:10])}. Give each column an embedding of its own, and build the rest as before."
    )
