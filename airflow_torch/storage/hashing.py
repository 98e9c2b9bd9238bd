"""Hashes: a fast checksum of stored files (XXH3, 64 bits), and a stable digest of JSON data."""

import hashlib
import json
from pathlib import Path
from typing import Any, BinaryIO


def checksum(content: Any) -> str:
    """`content` is anything with the buffer protocol."""
    import xxhash  # an agent needs only `digest`, and its node may have nothing but torch

    return xxhash.xxh3_64_hexdigest(content)


def file_checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return stream_checksum(stream, 1 << 20)


def stream_checksum(stream: BinaryIO, chunk_bytes: int) -> str:
    state = running_checksum()
    while chunk := stream.read(chunk_bytes):
        state.update(chunk)
    return state.hexdigest()


def running_checksum() -> Any:
    """With `update` and `hexdigest`, as hashlib's objects."""
    import xxhash

    return xxhash.xxh3_64()


def digest(value: Any) -> str:
    """32 hex digits that are the same in every process. `value` is JSON data; the order of keys counts."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:32]
