"""Chooses the options for one CSV or JSON file from its first bytes, so that a misread is an error."""

import json
from collections.abc import Mapping

import fsspec.compression
import fsspec.utils

from airflow_torch.errors import AirflowTorchError, ConfigurationError, DataError
from airflow_torch.spark.sources.listing import extension
from airflow_torch.storage.location import Location

_SAMPLE_BYTES = 1 << 16
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_OTHER_SEPARATORS = (b";", b"\t", b"|")

STRICT_OPTIONS = {
    "csv": {
        "header": "true",
        "inferschema": "true",
        "mode": "FAILFAST",
        "escape": '"',  # a doubled quote is a quote, and a backslash is a backslash
        "unescapedquotehandling": "RAISE_ERROR",
    },
    "json": {"mode": "FAILFAST"},
}


def is_on(options: Mapping[str, str], name: str) -> bool:
    return options.get(name, "").lower() == "true"


def csv_layout(file: Location, options: Mapping[str, str]) -> tuple[dict[str, str], bytes]:
    """The file's options, and its header line: files that share both can be read as one."""
    lines = _sample(file, options).splitlines()
    header = next((line for line in lines if line.strip()), b"")
    chosen = dict(options)
    if not {"sep", "delimiter"} & options.keys():
        if extension(file) == "tsv":
            chosen["sep"] = "\t"
        else:
            _check_separator(file, header)
    if header and "comment" not in options:
        # We compare the headers. Spark's check would refuse an unnamed column, such as pandas' index.
        chosen.setdefault("enforceschema", "true")
    return chosen, header if is_on(options, "header") else b""


def json_layout(file: Location, options: Mapping[str, str]) -> tuple[dict[str, str], bytes]:
    sample = _sample(file, options).strip()
    if sample.startswith(b"["):
        first, _, rest = sample.partition(b"\n")
        return {"multiline": str(not (rest and _is_json(first))).lower(), **options}, b""
    if is_on(options, "multiline") and _has_second_record(sample):
        raise ConfigurationError(
            f"{file} holds several JSON records, and with multiLine Spark would read only the first. "
            "Leave multiLine out, and write one record to a line."
        )
    return dict(options), b""


def _sample(file: Location, options: Mapping[str, str]) -> bytes:
    """Empty where Python cannot unpack the file; Spark's own checks remain."""
    codec = fsspec.utils.infer_compression(file.name)
    if codec in ("zip", "xz", "lzma"):
        raise ConfigurationError(f"Spark cannot unpack {file}. Unpack it first, or use gzip or bzip2.")
    if codec is None and file.name.endswith((".zst", ".zstd", ".lz4", ".snappy", ".deflate")):
        return b""
    with file.open() as stream:
        try:
            sample = fsspec.compression.compr[codec](stream, mode="rb").read(_SAMPLE_BYTES)
        except (EOFError, OSError) as error:
            if isinstance(error, AirflowTorchError) or getattr(error, "errno", None):
                raise
            raise DataError(
                f"{file} cannot be unpacked as {codec}: {error}. Restore or remove it."
            ) from error
    if not {"encoding", "charset"} & options.keys():
        _check_encoding(file, sample)
    return sample.removeprefix(_BYTE_ORDER_MARK)


def _check_encoding(file: Location, sample: bytes) -> None:
    try:
        sample.decode()
        is_utf8 = b"\0" not in sample[:4]
    except UnicodeDecodeError as error:
        is_utf8 = error.reason == "unexpected end of data" and len(sample) == _SAMPLE_BYTES
    if not is_utf8:
        raise DataError(
            f"{file} is not UTF-8 text. Save it as UTF-8, or name its encoding: "
            "options={'encoding': 'ISO-8859-1'}, or {'encoding': 'UTF-16', 'multiLine': True}."
        )


def _check_separator(file: Location, header: bytes) -> None:
    unquoted = b"".join(header.split(b'"')[::2])
    other = max(_OTHER_SEPARATORS, key=unquoted.count)
    if unquoted.count(other) > unquoted.count(b","):
        raise ConfigurationError(
            f"{file} seems to be separated by {other.decode()!r}, not by commas. "
            f"Pass options={{'sep': {other.decode()!r}}}, or {{'sep': ','}} if commas are right."
        )


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _has_second_record(sample: bytes) -> bool:
    text = sample.decode(errors="replace")
    try:
        return json.JSONDecoder().raw_decode(text)[1] < len(text)
    except (ValueError, RecursionError):
        return False
