"""Every error that this package raises on purpose. Retry policies can match on these types.

The functions at the end carry one from process to process, also from a rank with an older Python.
"""

from __future__ import annotations

import platform
import sys
import traceback
from collections.abc import Mapping
from types import TracebackType


class AirflowTorchError(Exception):
    """The base of all errors below."""


class ConfigurationError(AirflowTorchError, ValueError):
    """An argument or the environment is wrong. Operators fail on it at once, without retries."""


class DataError(AirflowTorchError, ValueError):
    """The data cannot be used as it is: it is empty, say, or holds a value that has no encoding."""


class DamagedDataError(DataError):
    """A stored file is missing, or differs from what was written."""


class UserCodeError(AirflowTorchError):
    """The user's script or function raised an exception, or exited with a code other than 0."""


class NonFiniteLossError(UserCodeError):
    """The loss or the weights became NaN or infinite. The last good checkpoint is kept."""


class OutOfMemoryError(AirflowTorchError):
    """A rank ran out of GPU or host memory."""


class SignalError(AirflowTorchError):
    """Training was stopped or killed from outside, or crashed in native code."""


class HangError(AirflowTorchError):
    """No rank made progress for `hang_timeout` seconds."""


class NodeLostError(AirflowTorchError):
    """A node, its agent or the network between the ranks went away."""


class GpusBusyError(AirflowTorchError):
    """There are enough GPUs, and others hold them now."""


class TooFewGpusError(ConfigurationError):
    """The hosts have too few healthy GPUs of that size, free or not."""


NODE_LIBRARIES = ("numpy", "pyarrow", "safetensors", "xxhash")


def missing_library_error(error: ModuleNotFoundError) -> ConfigurationError:
    """For a node whose Python has torch, and not all that our loader and training library need."""
    return ConfigurationError(
        f"{sys.executable} on {platform.node()} has no module {error.name}. To read datasets or use "
        f"airflow_torch.training there, run: pip install {' '.join(NODE_LIBRARIES)}"
    )


def serialize_error(error: AirflowTorchError) -> dict[str, str]:
    """As data for JSON. Its "kind" names the nearest of the classes above."""
    kind = next(cls for cls in type(error).__mro__ if cls.__module__ == __name__)
    return {"kind": kind.__name__, "message": "\n".join([str(error), *getattr(error, "__notes__", ())])}


def deserialize_error(data: Mapping[str, str]) -> AirflowTorchError:
    return globals().get(data["kind"], AirflowTorchError)(data["message"])


def format_traceback(error: BaseException, frames: TracebackType | None) -> str:
    """As text, since a traceback cannot leave its process."""
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
