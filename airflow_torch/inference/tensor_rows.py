"""Moves a tensor, sharded or not, a few rows at a time, so that no rank needs room for all of it."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

PIECE_BYTES = 4 << 20
Box = tuple[range, ...]  # the indices of a part of a tensor, in each dimension


def is_sharded(tensor: Any) -> bool:
    """Without importing DTensor, which takes a second."""
    return hasattr(tensor, "device_mesh")


def own_part(tensor: Any) -> torch.Tensor:
    """This rank's values, in the same memory, with at least one dimension."""
    return torch.atleast_1d(tensor.detach().to_local() if is_sharded(tensor) else tensor.detach())


def own_box(tensor: Any) -> Box:
    """Where `own_part` lies in the whole."""
    if not is_sharded(tensor) or not tensor.ndim:
        return tuple(map(range, tensor.shape or (1,)))
    [chunk] = tensor.__create_chunk_list__()  # as torch's checkpoints ask
    return tuple(range(first, first + size) for first, size in zip(chunk.offsets, chunk.sizes, strict=True))


def pieces(rows: range, shape: Sequence[int], dtype: torch.dtype) -> list[range]:
    """These rows of such a tensor, in runs of a few megabytes."""
    if not (row_bytes := math.prod(shape[1:]) * dtype.itemsize):
        return []
    step = max(1, PIECE_BYTES // row_bytes)
    return [rows[first : first + step] for first in range(0, len(rows), step)]


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """In the same memory, if it is contiguous. Collectives and numpy refuse some dtypes."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def put_rows(tensor: torch.Tensor, rows: range, values: torch.Tensor) -> None:
    """Keep what is this rank's of these rows of the whole."""
    mine, *others = own_box(tensor)
    if kept := overlap(mine, rows):
        source = values[(_within(kept, rows), *(slice(one.start, one.stop) for one in others))]
        own_part(tensor)[_within(kept, mine)].copy_(source)


def whole_rows(tensor: Any) -> Iterator[tuple[range, torch.Tensor]]:
    """All rows, in order. If it is sharded, every rank must take them all."""
    part, shape = own_part(tensor), tensor.shape or (1,)
    if not is_sharded(tensor):
        yield from (
            (rows, part[rows.start : rows.stop]) for rows in pieces(range(shape[0]), shape, part.dtype)
        )
        return
    boxes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(boxes, own_box(tensor))
    owners = {box: boxes.index(box) for box in boxes if all(box)}
    for rows in pieces(range(shape[0]), shape, part.dtype):
        whole = torch.empty(len(rows), *shape[1:], dtype=part.dtype, device=tensor.device_mesh.device_type)
        for (theirs, *others), owner in owners.items():
            if shared := overlap(theirs, rows):
                place = whole[(_within(shared, rows), *(slice(one.start, one.stop) for one in others))]
                if owner == dist.get_rank():
                    place.copy_(part[_within(shared, theirs)])
                dist.broadcast(as_bytes(dense := place.contiguous()), owner)
                place.copy_(dense)
        yield rows, whole


def _within(rows: range, outer: range) -> slice:
    return slice(rows.start - outer.start, rows.stop - outer.start)
