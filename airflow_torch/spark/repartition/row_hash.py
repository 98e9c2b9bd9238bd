"""What identifies a row, as Spark's SQL and as NumPy. The two must agree, so they stand side by side.

A row without a key is known by its values, so it keeps its split when its file is rewritten or compacted.
Neither the order of the columns, nor a wider type of number, nor a new column of nulls changes it. The
identical rows of one file are numbered, and step through the fractions.

A change here needs `_REUSE_KEY_VERSION` in spark/sources/config.py raised.
"""

import struct
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh64_intdigest

SPLIT_SALT, ORDER_SALT, CLASS_SALT = 1, 2, 3
COPY_STEP = 0.6180339887498949  # the golden ratio, whose multiples fill the range from 0 to 1 most evenly

_SPARK_SEED = 42
_EXACT = 2**53  # from here on, a double does not tell integers apart
_NUMBERS = ("tinyint", "smallint", "int", "bigint", "float", "double", "decimal", "boolean")
_PRIMES = np.array(
    [0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5], "u8"
)


def quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def content_terms(dtypes: Iterable[tuple[str, str]]) -> list[str]:
    """The arguments of Spark's xxhash64. It skips nulls, so each value follows a mark of its column."""
    terms = []
    for name, kind in sorted(dtypes, key=lambda column: column[0].lower()):
        value, family = quote(name), kind.partition("(")[0]
        terms.append(f"if(isnull({value}), null, {_mark(name)}L)")
        if family in _NUMBERS:
            terms.append(f"double({value})")
        elif family == "date":
            terms.append(f"double(unix_date({value}))")
        else:  # Spark cannot hash a map or a variant
            terms.append(f"string({value})" if "map<" in kind or "variant" in kind else value)
        if family in ("bigint", "decimal"):
            terms.append(f"if(abs(double({value})) >= {_EXACT}D, {value}, null)")
    return terms


def can_hash(schema: pa.Schema, key: Sequence[str]) -> bool:
    """Whether `shares` knows these columns."""
    if key:
        kinds = [field.type for field in schema if field.name.lower() in map(str.lower, key)]
        return all(pa.types.is_integer(kind) or kind == pa.string() for kind in kinds)
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_timestamp)
    plain = (pa.bool_(), pa.date32(), pa.string(), pa.binary())
    return all(kind in plain or any(test(kind) for test in tests) for kind in schema.types)


def shares(rows: pa.Table, seed: int, key: Sequence[str]) -> np.ndarray:
    """A number from 0 to 1 for each row of a file, which decides its split."""
    start = xxh64_intdigest(struct.pack("<q", seed), _SPARK_SEED)
    hashes = np.full(len(rows), xxh64_intdigest(struct.pack("<i", SPLIT_SALT), start), np.uint64)
    columns = {name.lower(): column for name, column in zip(rows.column_names, rows.columns, strict=True)}
    for name in map(str.lower, key) if key else sorted(columns):
        present = columns[name].is_valid().to_numpy() if columns[name].null_count else slice(None)
        values = columns[name].drop_null()
        if key:
            hashes[present] = _add_bytes(hashes[present], values.cast(pa.string()))
        else:
            hashes[present] = _add_values(_add_words(hashes[present], np.array([_mark(name)])), values)
    drawn = (hashes >> np.uint64(11)) / float(_EXACT)
    return drawn if key else np.fmod(drawn + _number_copies(hashes) * COPY_STEP, 1.0)


def _mark(name: str) -> int:
    return xxh64_intdigest(name.lower().encode()) >> 1


def _add_values(hashes: np.ndarray, values: pa.ChunkedArray) -> np.ndarray:
    if values.type in (pa.string(), pa.binary()):
        return _add_bytes(hashes, values)
    if pa.types.is_timestamp(values.type):
        return _add_words(hashes, values.cast(pa.int64()).to_numpy())
    numbers = (values.cast(pa.int32()) if values.type == pa.date32() else values).to_numpy()
    doubles = numbers.astype(np.float64)
    hashes = _add_words(hashes, np.where(np.isnan(doubles), np.nan, doubles + 0.0))  # one NaN, and one zero
    if values.type == pa.int64() and (large := np.abs(doubles) >= _EXACT).any():
        hashes[large] = _add_words(hashes[large], numbers[large])
    return hashes


def _add_bytes(hashes: np.ndarray, values: pa.ChunkedArray) -> np.ndarray:
    encoded = pc.dictionary_encode(values.cast(pa.large_binary()).combine_chunks())
    texts = map(encoded.dictionary.to_pylist().__getitem__, encoded.indices.to_numpy().tolist())
    return np.fromiter(map(xxh64_intdigest, texts, hashes.tolist()), np.uint64, len(hashes))


def _add_words(seeds: np.ndarray, words: np.ndarray) -> np.ndarray:
    """XXH64 of 8 bytes, each with its own seed."""
    one, two, three, four, five = _PRIMES
    hashes = _rotate((seeds + five + 8) ^ (_rotate(words.view(np.uint64) * two, 31) * one), 27) * one + four
    hashes = (hashes ^ (hashes >> 33)) * two
    hashes = (hashes ^ (hashes >> 29)) * three
    return hashes ^ (hashes >> 32)


def _rotate(words: np.ndarray, bits: int) -> np.ndarray:
    return (words << bits) | (words >> (64 - bits))


def _number_copies(hashes: np.ndarray) -> np.ndarray:
    """How many rows before each one have its hash."""
    order = np.argsort(hashes, kind="stable")
    copies, ranked = np.empty(len(hashes), np.int64), hashes[order]
    copies[order] = np.arange(len(hashes)) - np.searchsorted(ranked, ranked)
    return copies
