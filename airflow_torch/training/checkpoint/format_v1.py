"""Reads format 1 of a `Run`'s checkpoint, in which `torch.save` wrote the tensors too.

shared.pt      what is the same on every rank
rank-<r>.pt    what is a rank's own, with its rows of each sharded tensor
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch

from airflow_torch.errors import DamagedDataError
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint import references
from airflow_torch.training.checkpoint.chunks import ChunkCopier, StoredChunk
from airflow_torch.training.checkpoint.fetching import Fetcher, StoredFile
from airflow_torch.training.checkpoint.shards import find_dtensors

_SHARD_MARK = "airflow_torch_shard_of"


class FormatV1Reader:
    """Gives a state the form that format 2 has. The files are mapped, to spare the memory."""

    def __init__(self, folder: Location, receipts: list[dict[str, Any]], fetcher: Fetcher) -> None:
        self._folder, self._receipts, self._fetcher = folder, receipts, fetcher
        self._chunks: dict[str, dict[tuple[int, ...], torch.Tensor]] = defaultdict(dict)

    def read_skeletons(self, ranks: list[int]) -> list[dict[str, Any]]:
        """The shared one, and those of these ranks."""
        shared, *own = self._read([("shared.pt", 0), *((f"rank-{rank}.pt", rank) for rank in ranks)])
        if len(self._receipts) > 1 and find_dtensors(shared):
            raise DamagedDataError(f"{self._folder} holds only rank 0's shards.")
        is_sharded = any(isinstance(leaf, dict) for _, leaf in references.leaves(own[0], _SHARD_MARK))
        others = [rank for rank in range(len(self._receipts)) if is_sharded and rank not in ranks]
        for rank, state in zip(
            others, self._read([(f"rank-{rank}.pt", rank) for rank in others]), strict=True
        ):
            self._skeleton(state, rank)  # for its rows
        return [self._skeleton(shared, None), *map(self._skeleton, own, ranks)]

    def fill(self, targets: dict[str, torch.Tensor]) -> None:
        stored = {
            key: [StoredChunk(offsets, part.shape, offsets) for offsets, part in parts.items()]
            for key, parts in self._chunks.items()
        }
        copier = ChunkCopier(targets, stored)
        for offsets in copier.sources:
            copier.copy_from(offsets, partial(self._chunk, offsets))

    def _chunk(self, offsets: tuple[int, ...], key: str) -> torch.Tensor:
        return self._chunks[key][offsets]

    def _read(self, files: list[tuple[str, int]]) -> list[Any]:
        stored = [
            StoredFile((self._folder / name,), self._receipts[rank].get("checksums", {}).get(name))
            for name, rank in files
        ]
        return self._fetcher.load_plain(stored, mapped=True)

    def _skeleton(self, state: Any, rank: int | None) -> Any:
        stand_ins: dict[int, Any] = {}
        for path, leaf in references.leaves(state, _SHARD_MARK):
            if isinstance(leaf, dict):
                key, part = repr(path), leaf["whole"] if "whole" in leaf else leaf["rows"]
                form = {"shape": tuple(leaf[_SHARD_MARK]), "layout": leaf.get("layout", "")}
                offsets = (leaf.get("first_row", 0), *[0] * part.ndim)[: part.ndim]
            elif references.fits_safetensors(leaf):
                key, part, form, offsets = repr((rank, path)), leaf, {}, (0,) * leaf.ndim
            else:
                stand_ins[id(leaf)] = leaf.clone()
                continue
            if part.numel():
                self._chunks[key][offsets] = part
            stand_ins[id(leaf)] = references.reference_to(key, part) | form
        return references.with_replaced(state, stand_ins)
