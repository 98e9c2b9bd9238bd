"""Checks the loader's arguments that say which rows come how often."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real

import pyarrow as pa

from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.mixing import PERIOD
from airflow_torch.loading.plan import Sampling
from airflow_torch.settings.arguments import suggest


def check_sampling(sampling: Sampling, schema: pa.Schema) -> Sampling:
    if sampling.balance is not None and sampling.weights is not None:
        raise ConfigurationError("Pass either balance or weights. For both, multiply them into one column.")
    for name in ("balance", "weights", "mix"):
        if getattr(sampling, name) not in (None, ()) and not sampling.shuffle:
            raise ConfigurationError(
                f"{name} draws rows at random, and shuffle=False gives each once, in order. Leave one out."
            )
    for name, kind in (("balance", "classes"), ("weights", "numbers")):
        if (column := getattr(sampling, name)) is None:
            continue
        if column not in schema.names:
            raise ConfigurationError(
                f"{name} names no column: {column!r}. {suggest(str(column), schema.names)}"
            )
        found = schema.field(column).type
        found = found.value_type if pa.types.is_dictionary(found) else found
        is_text = pa.types.is_string(found) or pa.types.is_large_string(found)
        is_number = pa.types.is_integer(found) or pa.types.is_floating(found) or pa.types.is_boolean(found)
        if not (is_number or (is_text and name == "balance")):
            raise ConfigurationError(
                f"{name} needs a column of {kind}, one in each row, and {column!r} is {found}. Make one with "
                "PrepareOperator."
            )
    return sampling


def as_shares(mix: object, names: Sequence[str], global_batch_size: int) -> tuple[float, ...]:
    """In the order of the datasets' names, with a sum of 1."""
    if mix is None:
        return ()
    if not names:
        raise ConfigurationError("mix needs datasets with names, as in dataset={'reviews': ..., 'faq': ...}.")
    if not isinstance(mix, Mapping) or set(mix) != set(names):
        raise ConfigurationError(
            f"mix must give a share to each of the datasets {list(names)}, such as 0.3, not {mix!r}."
        )
    for name, share in mix.items():
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) < math.inf:
            raise ConfigurationError(f"The share of {name!r} must be a number of 0 or more, not {share!r}.")
    if not (total := math.fsum(mix.values())):
        raise ConfigurationError("Every share in mix is 0. Give some dataset more.")
    for name, share in mix.items():
        if 0 < share / total * global_batch_size * PERIOD < 1:
            raise ConfigurationError(
                f"The share of {name!r} is less than one row in {PERIOD:,} steps. Raise it, or make it 0."
            )
    return tuple(float(mix[name] / total) for name in names)
