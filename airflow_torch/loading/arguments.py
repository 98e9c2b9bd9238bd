"""Checks the loader's arguments, and fills in those that the environment knows."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

from airflow_torch.datasets.columns.fields import (
    all_names,
    field_of,
    has_field,
    nearest_fields,
    struct_members,
)
from airflow_torch.datasets.columns.to_numpy import check_fields, is_ragged, tensor_dtype
from airflow_torch.errors import ConfigurationError
from airflow_torch.settings.arguments import as_int

_DATALOADER_ARGUMENTS = {
    (
        "num_workers",
        "persistent_workers",
        "worker_init_fn",
        "multiprocessing_context",
        "timeout",
        "in_order",
    ): "It reads ahead in threads of its own. For costly work on each batch, use transform= and workers=.",
    ("pin_memory", "pin_memory_device"): "With a CUDA device=, it pins and copies each batch itself.",
    ("prefetch_factor",): "Use prefetch=, the batches to read ahead.",
    ("sampler", "batch_sampler"): "It shuffles, and divides the rows among the ranks itself.",
    ("generator",): "Use seed=.",
    ("collate_fn",): "It makes batches itself. Change them with transform=.",
}


def refuse_dataloader_arguments(arguments: Mapping[str, object]) -> None:
    """Those of a DataLoader come out of habit, so each gets an answer."""
    for name in arguments:
        for names, answer in _DATALOADER_ARGUMENTS.items():
            if name in names:
                raise ConfigurationError(f"A Loader takes no {name}: leave it out. {answer}")
        raise TypeError(f"Loader got an unexpected keyword argument {name!r}")


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and the world size: as given, else torch.distributed's, else torchrun's, else alone."""
    if dist.is_available() and dist.is_initialized():
        found: tuple[object, object] = dist.get_rank(), dist.get_world_size()
    else:
        found = os.environ.get("RANK") or None, os.environ.get("WORLD_SIZE") or 1
    size = as_int("world_size", found[1] if world_size is None else world_size, minimum=1)
    if rank is None and size == 1:
        return 0, 1
    if rank is None and found[0] is None:
        raise ConfigurationError(
            f"The world size is {size}, but this process has no rank. Pass rank=, or start it with torchrun."
        )
    return as_int("rank", found[0] if rank is None else rank, minimum=0, maximum=size - 1), size


def resolve_global_batch_size(batch_size: int | None, global_batch_size: int | None, world_size: int) -> int:
    if (batch_size is None) == (global_batch_size is None):
        raise ConfigurationError(
            "Pass either batch_size (rows on each rank) or global_batch_size (rows on all ranks together); "
            f"found {'neither' if batch_size is None else 'both'}."
        )
    if batch_size is None:
        return as_int("global_batch_size", global_batch_size, minimum=1)
    return as_int("batch_size", batch_size, minimum=1) * world_size


def select_fields(schema: pa.Schema, columns: Sequence[str] | None) -> list[pa.Field]:
    names = schema.names if columns is None else list(columns)
    if not names:
        raise ConfigurationError("columns must name at least one column. Leave it out to get them all.")
    known = Counter(schema.names)
    for name in names:
        if known[name] > 1:
            raise ConfigurationError(f"The dataset has {known[name]} columns named {name!r}. Rename them.")
        if not isinstance(name, str) or not has_field(schema, name):
            raise ConfigurationError(
                f"The dataset has no column {name!r}. {nearest_fields(str(name), schema)}"
            )
    uses = Counter(all_names(schema))
    leaves = {leaf.name: leaf for name in names for leaf in _leaves(field_of(schema, name), uses)}
    check_fields(fields := list(leaves.values()), allow_text=True)
    return fields


def _leaves(field: pa.Field, uses: Counter[str]) -> Iterator[pa.Field]:
    """A struct is handed out field by field."""
    if not (members := struct_members(field)):
        yield field
        return
    for member in members:
        if uses[member.name] > 1:
            raise ConfigurationError(
                f"A field of the struct {field.name!r} would be handed out as {member.name!r}, and another "
                "column has that name. Rename one, or name the fields that you want with columns=[...]."
            )
        yield from _leaves(member, uses)


def bucket_column(name: object, fields: list[pa.Field], *, shuffle: bool) -> str | None:
    if name is None:
        return None
    if not shuffle:
        raise ConfigurationError(
            "bucket_by changes the order of rows, and shuffle=False keeps the stored one. Leave one out."
        )
    lists = [field.name for field in fields if is_ragged(field.type)]
    if name not in lists:
        raise ConfigurationError(
            f"bucket_by must name a column of lists that vary in length, not {name!r}. "
            f"Among the columns that are handed out, those are: {', '.join(map(repr, lists)) or 'none'}."
        )
    return str(name)


def dtype_casts(fields: list[pa.Field]) -> dict[str, torch.dtype]:
    """The columns that are handed out as another dtype than the stored one."""
    dtypes = {}
    for field in fields:
        if name := tensor_dtype(field):
            dtype = getattr(torch, name, None)
            if not isinstance(dtype, torch.dtype):
                raise ConfigurationError(
                    f"Column {field.name!r} asks for dtype {name!r} in its metadata, which torch lacks. "
                    "Write it with a name such as 'float32' or 'int64'."
                )
            dtypes[field.name] = dtype
    return dtypes


def numpy_casts(dtypes: dict[str, torch.dtype]) -> dict[str, np.dtype]:
    """Those of the casts that numpy can make: it has no bfloat16."""
    known = {}
    for name, dtype in dtypes.items():
        with suppress(TypeError):
            known[name] = torch.empty(0, dtype=dtype).numpy().dtype
    return known
