"""A function with its arguments, as a folder of files for the ranks.

call.pickle        the call, by value, with the statements that define what is in it
arguments.pickle   where that is an earlier try's call, this try's plain arguments
python.txt         the version of Python whose bytecode it holds
cloudpickle/       for a Python that has none

The ranks import this before they know that they have the task's Python.
"""

from __future__ import annotations

import inspect
import pickle
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from airflow_torch.errors import ConfigurationError

# With the largest `code` folder, this stays within a message of Spark Connect.
MOST_BYTES = 32 << 20
CALL_NAME = "call.pickle"
_ARGUMENTS_NAME = "arguments.pickle"
_PYTHON = f"{sys.version_info[0]}.{sys.version_info[1]}"

arguments: dict[str, Any] = {}  # on a rank: those of the call that it has loaded, by name


def pack_call(call: partial[Any], code: Path | None) -> dict[str, bytes]:
    """The folder's files, by name. They may hold secrets."""
    import cloudpickle

    from airflow_torch.packaging.pickling import definitions_in, dumps

    call = partial(call)
    vars(call)["definitions"] = definitions_in(call, code=code)
    content = dumps(call, code=code)
    if len(content) > MOST_BYTES:
        raise ConfigurationError(
            f"The function, its arguments and the globals that it uses take {len(content):,} bytes, and at "
            f"most {MOST_BYTES >> 20} MiB can travel. Store large data in a file, and pass its URI."
        )
    library = sorted(Path(cloudpickle.__file__).parent.glob("*.py"))
    return {
        CALL_NAME: content,
        "python.txt": _PYTHON.encode(),
        **{f"cloudpickle/{file.name}": file.read_bytes() for file in library},
    }


def pack_plain_arguments(call: partial[Any]) -> dict[str, bytes]:
    """A new secret or the try's number can only be here. Objects must stay with their own classes."""
    given = [*enumerate(call.args), *call.keywords.items()]
    return {_ARGUMENTS_NAME: pickle.dumps({key: value for key, value in given if _is_plain(value)})}


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in (str, int, float, bool, type(None))


def load_call(folder: Path) -> Callable[[], Any]:
    wanted = (folder / "python.txt").read_text()
    if wanted != _PYTHON:  # another version's bytecode would crash the interpreter
        raise ConfigurationError(
            f"A function runs only under the Python that Airflow has, {wanted}, and {sys.executable} is "
            f"{_PYTHON}. Set python to a {wanted} interpreter, or run a script with TorchrunOperator."
        )
    sys.path.append(str(folder))
    from airflow_torch.packaging.definitions import remember
    from airflow_torch.packaging.pickling import loads, send_by_value

    send_by_value()
    call, newer = loads((folder / CALL_NAME).read_bytes()), folder / _ARGUMENTS_NAME
    plain = pickle.loads(newer.read_bytes()) if newer.exists() else {}
    args = [plain.get(index, value) for index, value in enumerate(call.args)]
    kwargs = {name: plain.get(name, value) for name, value in call.keywords.items()}
    remember(getattr(call, "definitions", ()))  # an earlier release's snapshot has none
    arguments.update(inspect.signature(call.func).bind(*args, **kwargs).arguments)
    return partial(call.func, *args, **kwargs)
