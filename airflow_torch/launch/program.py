"""Checks what the user asked to run, and names its source."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow_torch.contracts.arguments import is_unset
from airflow_torch.contracts.job import Program
from airflow_torch.errors import ConfigurationError
from airflow_torch.shipping.fingerprint import code_files
from airflow_torch.storage.checksums import file_checksum

# A script may write logs and data beside itself, which must not count as a change of its code.
_SOURCE_SUFFIXES = (".py", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".gin")


def check_program(
    dag_folder: Path, code: Path | None, script: Any, module: Any, args: Any, env: Any, python: Any
) -> Program:
    if is_unset(script) == is_unset(module):
        raise ConfigurationError("Pass one of script and module.")
    if is_unset(script):
        kind, target, home = "module", str(module), dag_folder
    else:
        file = Path(os.path.normpath(dag_folder / script))
        if not file.is_file():
            raise ConfigurationError(
                f"script must be a file, relative to the DAG file or absolute; {file} is not."
            )
        kind, target, home = "script", str(file), file.parent
    return Program(
        kind=kind,
        target=target,
        directory=str(code or home),
        code=str(code) if code else None,
        args=_as_args(args),
        env=_as_env(env),
        python=None if is_unset(python) else _find_python(str(python)),
    )


def source_digests(program: Program) -> dict[str, Any]:
    file = Path(program.target) if program.kind == "script" else _module_file(program)
    code = Path(program.code) if program.code else None
    sources = [file for file in code_files(code) if file.suffix in _SOURCE_SUFFIXES] if code else []
    return {
        "script": file_checksum(file) if file else program.target,
        "code": {str(source.relative_to(code or "")): file_checksum(source) for source in sources},
    }


def _module_file(program: Program) -> Path | None:
    stem = program.target.replace(".", "/")
    files = (Path(program.directory, name) for name in (f"{stem}/__main__.py", f"{stem}.py"))
    return next((file for file in files if file.is_file()), None)


def _as_args(args: Any) -> list[str]:
    if args is not None and (isinstance(args, str | bytes) or not isinstance(args, Sequence)):
        raise ConfigurationError('args must be a list, such as ["--epochs", "3"]: no shell splits them.')
    return [_as_text("args", arg) for arg in args or ()]


def _as_env(env: Any) -> dict[str, str]:
    if env is not None and not isinstance(env, Mapping):
        raise ConfigurationError(f"env must be a dict of names and values, not a {type(env).__name__}.")
    if odd := [name for name in env or () if not isinstance(name, str) or not name or "=" in name]:
        raise ConfigurationError(f"env has names that no environment variable can have: {odd}.")
    return {name: _as_text("env", value) for name, value in (env or {}).items() if value is not None}


def _as_text(name: str, value: Any) -> str:
    if "\0" in (text := str(value)) or len(text) > 100_000:
        raise ConfigurationError(
            f"A value in {name} holds a NUL or over 100,000 characters. Pass it in a file."
        )
    return text


def _find_python(name: str) -> str:
    if found := shutil.which(name):
        return str(Path(found).absolute())
    raise ConfigurationError(
        f"python must be an interpreter's path, or its name on the PATH; {name!r} is neither."
    )
