"""Runs the user's script as `python script.py` would, or their module or function, and records how it ends.

torchrun starts this in every rank, under the user's Python, which may be older than ours.
"""

from __future__ import annotations

import os
import re
import runpy
import signal
import sys
import time
import traceback
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from airflow_torch import errors
from airflow_torch.gpu.locks import join_lease
from airflow_torch.rank.reporter import RankReporter
from airflow_torch.rank.status import rank_status

# How gloo, NCCL and the store say that another rank has gone.
_PEER_LOST = re.compile(
    "Connection (closed|reset) by peer|Broken pipe|remote process exited|ncclRemoteError|ncclSystemError"
    "|Failed to recv|Connection was likely closed|communicator was aborted|connectFullMesh failed",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = re.compile(
    r"(CUDA|CUDA error:|HIP) out of memory|DefaultCPUAllocator: can't allocate memory"
)
_TRACEBACK_CHARACTERS = 20_000


def main() -> None:
    kind, target, *args = sys.argv[1:]
    join_lease()
    reporter = RankReporter(Path(os.environ["AIRFLOW_TORCH_STATUS"]))
    reporter.start()
    try:
        _run(kind, target, args)
    except SystemExit as request:
        if request.code == 128 + signal.SIGTERM:
            reporter.record_failure(
                errors.serialize_error(errors.SignalError("stopped before the end, on SIGTERM"))
            )
        elif request.code not in (None, 0):
            code = request.code if isinstance(request.code, int) else 1
            message = "" if isinstance(request.code, int) else f": {request.code}"
            exited = errors.UserCodeError(f"exited with code {code}{message}")
            reporter.record_failure(errors.serialize_error(exited))
        else:
            reporter.record_return()
        raise
    except BaseException as error:
        failure = _describe(error)
        reporter.record_failure(failure)
        if failure["lost_peer"]:
            # The rank at fault must be the first that torchrun finds dead.
            time.sleep(1)
        else:
            print(failure["traceback"], file=sys.stderr)
        sys.exit(1)
    reporter.record_return()


def _run(kind: str, target: str, args: list[str]) -> None:
    sys.argv = [target, *args]
    if kind == "module":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif kind == "function":
        _run_function(Path(target))
    else:
        _run_script(target)


def _run_function(folder: Path) -> None:
    from airflow_torch.packaging.call import load_call

    is_first = os.environ["RANK"] == "0"
    call = load_call(folder)
    from airflow_torch.rank.return_value import as_xcom  # only now is this Python known to be as new as ours

    value = call()
    if is_first:
        rank_status.result = {**(rank_status.result or {}), "value": as_xcom(value)}


def _run_script(target: str) -> None:
    sys.path[0] = str(Path(target).resolve().parent)
    # Unlike runpy, this leaves the script in place for threads and exit handlers that outlive its last line.
    script = types.ModuleType("__main__")
    script.__file__ = target
    script.__loader__ = SourceFileLoader("__main__", target)
    sys.modules[__spec__.name], sys.modules["__main__"] = sys.modules["__main__"], script
    exec(compile(Path(target).read_bytes(), target, "exec", dont_inherit=True), vars(script))


def _describe(error: BaseException) -> dict[str, Any]:
    """A serialized error, whose message follows "Rank 1 on host", with more fields."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__file__") in (__file__, runpy.__file__):
        frames = frames.tb_next
    text = errors.format_traceback(error, frames)
    if len(text) > _TRACEBACK_CHARACTERS:
        text = f"{text[: _TRACEBACK_CHARACTERS // 2]}\n[...]\n{text[-_TRACEBACK_CHARACTERS // 2 :]}"
    message = f"raised {type(error).__name__}: {str(error)[:2000]}".removesuffix(": ")
    kind = _error_class(error, frames)
    if isinstance(error, ModuleNotFoundError) and error.name in errors.NODE_LIBRARIES:
        kind, message = errors.ConfigurationError, f"cannot start: {errors.missing_library_error(error)}"
    lost_peer = kind is errors.NodeLostError and not isinstance(error, kind)
    return {**errors.serialize_error(kind(message)), "traceback": text, "lost_peer": lost_peer}


def _error_class(error: BaseException, frames: types.TracebackType | None) -> type[errors.AirflowTorchError]:
    names = [cls.__name__ for cls in type(error).__mro__]
    if "MemoryError" in names or "OutOfMemoryError" in names or _OUT_OF_MEMORY.search(str(error)):
        return errors.OutOfMemoryError
    if isinstance(error, errors.AirflowTorchError):
        return getattr(errors, errors.serialize_error(error)["kind"])
    if frames is None and isinstance(error, ImportError):
        return errors.ConfigurationError  # runpy found no such module
    from_torch = "gloo" in str(error) or _raised_in(frames).startswith("torch")
    if isinstance(error, RuntimeError) and from_torch and _PEER_LOST.search(str(error)):
        return errors.NodeLostError
    return errors.UserCodeError


def _raised_in(frames: types.TracebackType | None) -> str:
    """The module's name."""
    return ["", *(frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(frames))][-1]


if __name__ == "__main__":
    main()
