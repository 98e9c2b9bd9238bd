"""What a repartition is asked to do, checked before Spark starts, and the key under which it is reused."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import as_float, is_unset
from airflow_torch.spark.settings import SparkSettings
from airflow_torch.spark.sources.config import SourceConfig

DEFAULT_SHARD_BYTES = 64 << 20
MOST_SPLITS = 100

_SPLIT_NAME = re.compile(r"[^\W_][\w.-]{0,99}")


@dataclass(frozen=True)
class Splits:
    """By fractions, by predicates or, with neither, by source."""

    names: tuple[str, ...]
    fractions: tuple[float, ...] = ()
    predicates: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RepartitionConfig(SourceConfig):
    splits: Splits
    key: tuple[str, ...]
    stratify: tuple[str, ...] = ()
    seed: int
    shuffle: bool
    shard_size: int | None
    num_shards: int | None

    @property
    def sql_texts(self) -> list[str]:
        return [*super().sql_texts, *self.splits.predicates]

    @property
    def must_check_keys(self) -> bool:
        """Predicates and sources do not go by the key, so with them it takes a pass to keep its promise."""
        return bool(self.key) and not self.splits.fractions and len(self.splits.names) > 1

    @property
    def splits_by_content(self) -> bool:
        return len(self.splits.fractions) > 1 and not self.key

    def reuse_key(self, settings: SparkSettings) -> str | None:
        """None where a change of the inputs could go unseen."""
        return self._build_reuse_key("repartition", settings, self._own_arguments())

    def family(self, settings: SparkSettings) -> str | None:
        """What the parts that may stand side by side have in common."""
        return self._digest_arguments("repartition", settings, self._own_arguments())

    def _own_arguments(self) -> dict[str, Any]:
        dealt_by = [one.columns for one in self.source.window]
        return {
            "splits": [self.splits.names, self.splits.fractions, self.splits.predicates, self.key],
            "layout": [self.seed, self.shuffle, self.shard_size, self.num_shards],
            **({"stratify": [self.stratify, dealt_by]} if self.stratify else {}),
        }


def parse_splits(splits: Any, sources: Mapping[str, Any] | None) -> Splits:
    """`sources` is the argument source, where that is `{split: source}`."""
    if sources is not None:
        if not is_unset(splits):
            raise ConfigurationError("source is a dict, which names the splits already. Leave splits out.")
        return Splits(_check_split_names(sources))
    if is_unset(splits):
        return Splits(("train",), fractions=(1.0,))
    if not isinstance(splits, Mapping):
        raise ConfigurationError(
            "splits must be a dict of fractions, like {'train': 0.9, 'valid': 0.1}, or of SQL predicates, "
            f"not {splits!r}."
        )
    names = _check_split_names(splits)
    predicates = tuple(rule for rule in splits.values() if isinstance(rule, str) and not _is_number(rule))
    if len(predicates) == len(names):
        return Splits(names, predicates=predicates)
    if predicates:
        raise ConfigurationError(f"splits must be all fractions or all SQL predicates, not {dict(splits)!r}.")
    fractions = tuple(as_float(f"splits[{name!r}]", splits[name]) for name in names)
    if min(fractions) <= 0 or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise ConfigurationError(
            f"The fractions in splits must be above 0 and add up to 1, and {dict(splits)!r} add up to "
            f"{sum(fractions):g}. To use only a part of the rows, filter or sample them in refine."
        )
    return Splits(names, fractions=fractions)


def _check_split_names(names: Iterable[Any]) -> tuple[str, ...]:
    """They name folders."""
    listed = tuple(names)
    if not 1 <= len(listed) <= MOST_SPLITS:
        raise ConfigurationError(f"There must be 1 to {MOST_SPLITS} splits, not {len(listed)}.")
    for name in listed:
        if not isinstance(name, str) or not _SPLIT_NAME.fullmatch(name):
            raise ConfigurationError(
                f"A split's name must be letters and digits, with '_', '-' or '.' inside, not {name!r}."
            )
    return listed


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
