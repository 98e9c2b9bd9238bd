"""The stored form of a cache entry: a header (codec, checksum of the plain bytes), then the bytes."""

import struct

import numpy as np
import pyarrow as pa

from airflow_torch.storage.hashing import checksum

_HEADER = struct.Struct("<8s16s")
_PLAIN = b"plain   "
# Each of these is followed by the plain size, in four bytes.
_ZSTD = b"zstd"
_ZSTD_PLANES = b"zst8"  # every first byte of eight, then every second: exponents and high bytes meet
_PLANES = 8
_SAMPLE_BYTES = 64 << 10
_LARGEST_COMPRESSED = 1 << 30
# Below this, unpacking in every epoch costs more than the room is worth. Random floats save under a fifth.
_LEAST_SAVING = 0.25

HEADER_BYTES = _HEADER.size

CacheEntry = tuple[bytes, bytes]  # header, body


def pack_plain(content: bytes) -> CacheEntry:
    return _HEADER.pack(_PLAIN, checksum(content).encode()), content


def pack_compressed(content: bytes) -> CacheEntry | None:
    """None if that saves too little."""
    if len(content) > _LARGEST_COMPRESSED:
        return None
    sample = content[len(content) // 2 : len(content) // 2 + _SAMPLE_BYTES]
    codec = min((_ZSTD, _ZSTD_PLANES), key=lambda codec: len(_compress(codec, sample)))
    body = _compress(codec, content)
    if len(body) > (1 - _LEAST_SAVING) * len(content):
        return None
    return _HEADER.pack(codec + len(content).to_bytes(4, "little"), checksum(content).encode()), body


def is_plain(header: bytes) -> bool:
    return header.startswith(_PLAIN)


def unpack(header: bytes, body: bytes) -> bytes | None:
    """None if the entry is damaged."""
    if len(header) != HEADER_BYTES:
        return None
    form, expected = _HEADER.unpack(header)
    if form != _PLAIN:
        codec, size = form[:4], int.from_bytes(form[4:], "little")
        if codec not in (_ZSTD, _ZSTD_PLANES) or size > _LARGEST_COMPRESSED:
            return None
        try:
            body = _decompress(codec, body, size)
        except (OSError, pa.ArrowException):
            return None
    return body if checksum(body).encode() == expected else None


def _compress(codec: bytes, content: bytes) -> bytes:
    zstd = pa.Codec("zstd", 1)
    if codec == _ZSTD:
        return zstd.compress(content, asbytes=True)
    padded = np.frombuffer(content + bytes(-len(content) % _PLANES), np.uint8)
    # A frame for each plane, so that each gets a code table of its own.
    return b"".join(zstd.compress(plane.tobytes()) for plane in padded.reshape(-1, _PLANES).T)


def _decompress(codec: bytes, body: bytes, size: int) -> bytes:
    if codec == _ZSTD:
        return pa.Codec("zstd").decompress(body, size, asbytes=True)
    planes = np.frombuffer(pa.Codec("zstd").decompress(body, size + -size % _PLANES), np.uint8)
    return np.stack(list(planes.reshape(_PLANES, -1)), axis=1).ravel()[:size].tobytes()
