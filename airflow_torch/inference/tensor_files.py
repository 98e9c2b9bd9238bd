"""Safetensors files, read and written by rows.

The library needs a file on this host, maps all that it reads into memory, and writes only whole tensors.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.inference.model_header import METADATA, read_header
from airflow_torch.inference.tensor_rows import as_bytes, whole_rows
from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import files_of, is_index, read_index

# In the order in which the library lays them out, so that a file has the bytes that it would give.
_DTYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class StoredTensor:
    file: Location
    start: int  # in the file
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def rows(self) -> range:
        return range(self.shape[0] if self.shape else 1)

    def read(self, rows: range) -> torch.Tensor:
        values = torch.empty(len(rows), *self.shape[1:], dtype=self.dtype, device="cpu")
        first = self.start + rows.start * math.prod(self.shape[1:]) * self.dtype.itemsize
        memoryview(as_bytes(values).numpy())[:] = self.file.read_bytes(first, first + values.nbytes)  # type: ignore[arg-type]
        return values


def list_tensors(model: Location) -> dict[str, StoredTensor]:
    """From the headers alone."""
    if not is_index(model):
        return _list_file(model)
    try:
        shards = {file.name: _list_file(file) for file in files_of(model)[:-1]}
        return {name: shards[file][name] for name, file in read_index(model)[0].items()}
    except (FileNotFoundError, KeyError) as error:
        raise DamagedDataError(
            f"{model} lists what is not there ({error}). Copy all of the model's files, from one save."
        ) from None


def is_storable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _CODES and value.layout == torch.strided


def file_content(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> Iterator[Any]:
    """A file's bytes, a few megabytes at a time. If a tensor is sharded, every rank must take them all."""
    order = list(_CODES)
    names = sorted(tensors, key=lambda name: (order.index(tensors[name].dtype), name))
    header: dict[str, Any] = {METADATA: dict(sorted(metadata.items()))}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + size_of(tensor)
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": [*tensor.shape], "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        for _, values in whole_rows(tensors[name]):
            yield as_bytes(values).cpu().numpy()


def size_of(tensor: torch.Tensor) -> int:
    """Of the whole, if it is sharded."""
    return tensor.numel() * tensor.dtype.itemsize


def _list_file(file: Location) -> dict[str, StoredTensor]:
    tensors = {}
    try:
        header, data_start = read_header(file)
        header.pop(METADATA, None)
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in _DTYPES:
                raise ConfigurationError(
                    f"{name!r} in {file} has the dtype {entry['dtype']}, which cannot be loaded. Use a model "
                    "that is not quantized."
                )
            tensors[name] = one = StoredTensor(
                file, data_start + end, _DTYPES[entry["dtype"]], (*entry["shape"],)
            )
            start, end = end, end + math.prod(one.shape) * one.dtype.itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"the bytes of {name!r} do not fit its shape")
        if (size := file.size()) != data_start + end:
            raise ValueError(f"it has {size} bytes of {data_start + end}")
    except ConfigurationError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedDataError(f"{file} is not a whole safetensors file ({error}).") from None
    return tensors
