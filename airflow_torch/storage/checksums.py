"""The checksum of stored files: XXH3, 64 bits, which keeps up with a read from memory."""

from pathlib import Path
from typing import Any

import xxhash


def checksum(content: Any) -> str:
    """`content` is anything with the buffer protocol."""
    return xxhash.xxh3_64_hexdigest(content)


def file_checksum(path: Path) -> str:
    state = xxhash.xxh3_64()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            state.update(chunk)
    return state.hexdigest()
