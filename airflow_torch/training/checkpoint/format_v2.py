"""Format 2 of the files in a `Run`'s checkpoint.

shared.pt                     the skeleton of what is the same on every rank, written by rank 0
rank-<r>.pt                   that of this rank's own state
rank-<r>-<n>.safetensors      the chunks of tensors that this rank wrote

A file is small, since it is the unit of a checksum, of an upload and of a fetch. One of frozen weights lies
in a folder of its own, where later checkpoints find it too. They all depend on it, so it is stored twice.
"""

import io
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch

from airflow_torch.inference.tensor_files import file_content
from airflow_torch.inference.tensor_rows import as_bytes
from airflow_torch.inference.weights import refuse_nan
from airflow_torch.storage.hashing import checksum, digest, running_checksum
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint.chunks import ChunkCopier, StoredChunk
from airflow_torch.training.checkpoint.fetching import Fetcher, StoredFile, map_in_threads
from airflow_torch.training.checkpoint.references import fits_safetensors
from airflow_torch.training.checkpoint.staging import Snapshot, StagedChunk
from airflow_torch.workspace.layout import FROZEN_PREFIX

VERSION = 2
FILE_BYTES = 32 << 20
_LEAST_FROZEN_BYTES = 64 << 10  # less is not worth a file that others depend on

# In a receipt: "name", "checksum", and for tensors "chunks"; for frozen ones also "folder" and "content".
FileEntry = dict[str, Any]


class FormatV2Writer:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        # Only from the checkpoint before: pruning knows nothing of a save that is under way.
        self._frozen_files: dict[str, FileEntry] = {}  # by content
        self._last_content: dict[str, str] = {}  # by the chunks that a file holds

    def carry_on_from(self, folder: Location, receipts: list[dict[str, Any]], damaged: set[str]) -> None:
        """After a resume. A file whose URI is in `damaged` is written anew."""
        intact = (one for one in _entries(receipts) if _stored(folder, one).copies[0].uri not in damaged)
        self._frozen_files = {entry["content"]: entry for entry in intact if "content" in entry}

    def write(self, folder: Location, snapshot: Snapshot, what: str) -> list[FileEntry]:
        """This rank's files. `what` names the checkpoint in an error."""
        skeletons = {f"rank-{self._rank}.pt": snapshot.own, "shared.pt": snapshot.shared}
        entries = [
            _write_file((folder / name,), _plain_content(state))
            for name, state in skeletons.items()
            if state is not None
        ]
        write = partial(self._write_chunks, folder, what)
        entries += map_in_threads(lambda numbered: write(*numbered), enumerate(_pack(snapshot.chunks)))
        self._frozen_files = {entry["content"]: entry for entry in entries if "content" in entry}
        return entries

    def _write_chunks(self, folder: Location, what: str, number: int, chunks: list[StagedChunk]) -> FileEntry:
        first, frozen = chunks[0], {}
        is_safetensors = fits_safetensors(first.tensor)
        tensors = {chunk.key: chunk.tensor for chunk in chunks}
        boxes = {chunk.key: [list(chunk.offsets), list(chunk.tensor.shape)] for chunk in chunks}
        if (
            first.is_frozen
            and is_safetensors
            and sum(t.nbytes for t in tensors.values()) >= _LEAST_FROZEN_BYTES
        ):
            # By its bytes: a moving average needs no gradient either, and changes all the time.
            content = digest(
                [boxes, [[str(t.dtype), checksum(as_bytes(t).numpy())] for t in tensors.values()]]
            )
            place = digest(boxes)
            last, self._last_content[place] = self._last_content.get(place, content), content
            if content in self._frozen_files:
                return self._frozen_files[content]
            if content == last:
                frozen = {"folder": FROZEN_PREFIX + folder.name, "content": content}
        if first.owner[0] == "weights":
            refuse_nan(tensors, what)
        name = f"rank-{self._rank}-{number:05d}.{'safetensors' if is_safetensors else 'pt'}"
        parts = _safetensors_content(tensors, boxes) if is_safetensors else _plain_content(tensors)
        return _write_file(_copies(folder, {"name": name, **frozen}), parts) | {"chunks": boxes, **frozen}


class FormatV2Reader:
    def __init__(self, folder: Location, receipts: list[dict[str, Any]], fetcher: Fetcher) -> None:
        self._folder, self._entries, self._fetcher = folder, _entries(receipts), fetcher

    def read_skeletons(self, ranks: list[int]) -> list[dict[str, Any]]:
        """The shared one, and those of these ranks."""
        by_name = {entry["name"]: entry for entry in self._entries}
        names = ["shared.pt", *(f"rank-{rank}.pt" for rank in ranks)]
        return self._fetcher.load_plain([_stored(self._folder, by_name[name]) for name in names])

    def fill(self, targets: dict[str, torch.Tensor]) -> None:
        stored = defaultdict(list)
        for entry in self._entries:
            file = _stored(self._folder, entry)
            for key, (offsets, sizes) in entry.get("chunks", {}).items():
                stored[key].append(StoredChunk(offsets, sizes, file))
        copier = ChunkCopier(targets, stored)

        def copy(file: StoredFile, path: Path) -> None:
            with safetensors.safe_open(path, "pt") as tensors:
                copier.copy_from(file, tensors.get_tensor)

        others = [file for file in copier.sources if file.copies[0].name.endswith(".pt")]
        self._fetcher.read([file for file in copier.sources if file not in others], copy)
        for file, tensors in zip(others, self._fetcher.load_plain(others), strict=True):
            copier.copy_from(file, tensors.__getitem__)


def frozen_folders(receipt: dict[str, Any]) -> set[str]:
    """The names of those that it depends on."""
    return {entry["folder"] for entry in _entries([receipt]) if "folder" in entry}


def _entries(receipts: list[dict[str, Any]]) -> list[FileEntry]:
    return [entry for receipt in receipts for entry in receipt.get("files", ())]


def _copies(folder: Location, entry: FileEntry) -> tuple[Location, ...]:
    if "folder" not in entry:
        return (folder / entry["name"],)
    return tuple(folder.parent / entry["folder"] / f"{inside}{entry['name']}" for inside in ("", "copy/"))


def _stored(folder: Location, entry: FileEntry) -> StoredFile:
    return StoredFile(_copies(folder, entry), entry["checksum"])


def _pack(chunks: list[StagedChunk]) -> Iterator[list[StagedChunk]]:
    """A file's worth at a time. Weights are apart from the rest, which `restore_best` does not read."""

    def kind(chunk: StagedChunk) -> tuple[str, bool, str]:
        alone = "" if fits_safetensors(chunk.tensor) else chunk.key
        return chunk.owner[1] if chunk.owner[0] == "weights" else "", chunk.is_frozen, alone

    for _, alike in itertools.groupby(sorted(chunks, key=kind), kind):
        file: list[StagedChunk] = []
        size = 0
        for piece in itertools.chain.from_iterable(map(_cut_by_rows, alike)):
            if file and size + piece.tensor.nbytes > FILE_BYTES:
                yield file
                file, size = [], 0
            file.append(piece)
            size += piece.tensor.nbytes
        yield file


def _cut_by_rows(chunk: StagedChunk) -> list[StagedChunk]:
    tensor = chunk.tensor
    if not fits_safetensors(tensor) or tensor.nbytes <= FILE_BYTES:
        return [chunk]
    rows, (first, *others) = max(1, FILE_BYTES // tensor[0].nbytes), chunk.offsets
    return [
        chunk._replace(offsets=(first + start, *others), tensor=tensor[start : start + rows])
        for start in range(0, len(tensor), rows)
    ]


def _write_file(copies: tuple[Location, ...], content: Iterable[Any]) -> FileEntry:
    total = running_checksum()
    with ExitStack() as stack:
        drafts = [stack.enter_context(file.atomic_write(durable=True)) for file in copies]
        streams = [stack.enter_context(draft.open("wb")) for draft in drafts]
        for part in content:
            total.update(part)
            for stream in streams:
                stream.write(part)
    return {"name": copies[0].name, "checksum": total.hexdigest()}


def _plain_content(state: Any) -> list[Any]:
    torch.save(state, stream := io.BytesIO())
    return [stream.getbuffer()]


def _safetensors_content(tensors: dict[str, torch.Tensor], boxes: dict[str, Any]) -> Iterator[Any]:
    # As torch's HuggingFaceStorageReader wants the offsets, so that it can open a checkpoint too.
    sharding = {key: {"saved_offsets": offsets} for key, (offsets, _) in boxes.items()}
    return file_content(tensors, {"DCP_SHARDING_INFO": json.dumps(sharding)})
