"""Names a task's code and arguments, so that a new try can tell whether they have changed."""

import ast
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from airflow_torch.contracts.arguments import is_template
from airflow_torch.contracts.job import Program
from airflow_torch.shipping.imports import import_roots, users_files
from airflow_torch.storage.checksums import file_checksum

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".jsonnet", ".cfg", ".conf", ".ini", ".gin")
_SOURCE_SUFFIXES = (".py", ".sh", ".sql", ".txt", ".csv", ".tsv", *CONFIG_SUFFIXES)
_IMPORTS_AIRFLOW = re.compile(rb"^(from|import) airflow\b", re.MULTILINE)
# Airflow masks whatever has "token" in its name. A service's token has it at the end.
_OF_TEXT_MODELS = re.compile(
    r"(?<!api_)(?<!access_)(?<!auth_)(?<!hf_)token(s|_[a-z])|tokeni[sz]", re.IGNORECASE
)
_CREDENTIAL = re.compile(r"[\w.~+/=:|, -]{8,}")


def code_digests(program: Program, files: Iterable[Path]) -> dict[str, Any]:
    """Of those among the folder's files that decide what a checkpoint belongs to."""
    sources = [file for file in files if file.suffix in _SOURCE_SUFFIXES and file.is_file()]
    if program.code is None:  # the folder is shared with DAG files, which people edit to raise a limit
        sources = [f for f in sources if f.suffix != ".py" or not _IMPORTS_AIRFLOW.search(f.read_bytes())]
    digests = {f"code/{os.path.relpath(file, program.directory)}": file_checksum(file) for file in sources}
    if program.code:
        digests["the names of the files in code"] = " ".join(sorted(digests))
    if program.kind == "function":
        return digests
    script = program.script or _module_file(program)
    return {"script": file_checksum(script) if script else program.target, **digests}


def imported_files(program: Program, modules: Iterable[str]) -> dict[str, Path]:
    """By name, the user's modules among these, and all of theirs that those import. Nothing is run."""
    given = [Path(program.directory, root) for root in program.env.get("PYTHONPATH", "").split(os.pathsep)]
    homes = [*program.folders, *(import_roots(Path(program.code)) if program.code else ()), *given]
    roots, found, wanted, seen = list(map(str, homes)), {}, list(modules), set()
    while wanted:
        if (module := wanted.pop(0)) in seen:
            continue
        seen.add(module)
        for name, file in users_files(module, roots):
            if name not in found:
                found[name] = file
                wanted += imports_of(file, name if file.stem == "__init__" else name.rpartition(".")[0])
    return found


def imports_of(file: Path, package: str = "") -> Iterator[str]:
    with suppress(SyntaxError, ValueError):  # it may be meant for another Python
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (item.name for item in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (module, *(f"{module}.{item.name}" for item in node.names))


def same_on_each_try(template: Any, rendered: Any) -> Any:
    """A rendered argument, but with the templates that use the try's number as they were written."""
    return _paired(template, rendered, lambda text, item: text if "try_number" in text else item)


def masked_settings(template: Any, rendered: Any) -> list[Any]:
    """What came from Variables such as `max_tokens`, which Airflow takes for secrets."""
    pairs: list[tuple[str, Any]] = []
    _paired(template, rendered, lambda text, item: pairs.append((text, item)))
    pattern = re.compile(rf"\bvar\.[^}}]*({_OF_TEXT_MODELS.pattern})", re.IGNORECASE)
    return [item for text, item in pairs if pattern.search(text)]


def env_inputs(template: Any, env: Mapping[str, str], mask: Callable[[Any], Any]) -> dict[str, Any]:
    """A new secret, or the try's number, must not discard a checkpoint. `mask` is Airflow's."""
    env = dict(sorted(env.items()))
    steady = same_on_each_try(template, env)
    settings = {f"env {name}": mask(value) for name, value in steady.items() if _is_setting(name, value)}
    return {"env": mask(steady), **settings, "Variables in env": masked_settings(template, env)}


def _is_setting(name: str, value: str) -> bool:
    """Whether a variable that Airflow masks by its name is no secret, as TOKENIZER or EOS_TOKEN=</s>."""
    is_token = "token" in name.lower()
    return len(value) < 8 or (
        is_token and bool(_OF_TEXT_MODELS.search(name) or not _CREDENTIAL.fullmatch(value))
    )


def _paired(template: Any, rendered: Any, change: Callable[[str, Any], Any]) -> Any:
    """`change` gets each template with what it became."""
    if isinstance(rendered, dict):
        templates = template if isinstance(template, dict) else {}
        return {key: _paired(templates.get(key), item, change) for key, item in rendered.items()}
    if isinstance(rendered, list | tuple):
        is_alike = isinstance(template, list | tuple) and len(template) == len(rendered)
        return (
            [_paired(*pair, change) for pair in zip(template, rendered, strict=True)]
            if is_alike
            else rendered
        )
    return change(template, rendered) if isinstance(template, str) and is_template(template) else rendered


def _module_file(program: Program) -> Path | None:
    stem = program.target.replace(".", "/")
    files = (Path(program.directory, name) for name in (f"{stem}/__main__.py", f"{stem}.py"))
    return next((file for file in files if file.is_file()), None)
