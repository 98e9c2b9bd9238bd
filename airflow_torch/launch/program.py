"""What the user asked to run: checked, and with the inputs that its checkpoints belong to."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from airflow_torch.errors import ConfigurationError
from airflow_torch.launch.code_files import imports_of
from airflow_torch.masking import is_too_short_for_secret
from airflow_torch.node.job import Program
from airflow_torch.node.setup import find_placeholders
from airflow_torch.settings.arguments import is_template, is_unset, suggest
from airflow_torch.settings.environment import DATA_DIR, DATASET, DATASETS, UNNAMED, dataset_variable

# Airflow masks whatever has "token" in its name. A service's token has it at the end.
_OF_TEXT_MODELS = re.compile(
    r"(?<!api_)(?<!access_)(?<!auth_)(?<!hf_)token(s|_[a-z])|tokeni[sz]", re.IGNORECASE
)
_CREDENTIAL = re.compile(r"[\w.~+/=:|, -]{8,}")


@dataclass(frozen=True)
class PackagedProgram:
    """A program, and what only the task needs to know of it."""

    program: Program
    inputs: dict[str, Any]  # its arguments, as far as a checkpoint belongs to them
    imports: list[str]  # the modules that it names
    code: dict[str, Any] = field(default_factory=dict)  # what names its code, beyond its folder's files
    secrets: list[str] = field(default_factory=list, repr=False)  # beyond those in its args and env
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # for its snapshot, by name
    retry_files: dict[str, bytes] = field(default_factory=dict, repr=False)  # for that of an earlier try
    input_versions: dict[str, Any] = field(default_factory=dict)  # the versions of its changing inputs

    def with_input(
        self, name: str, value: Any, *, version: Any = None, may_change: bool = False
    ) -> "PackagedProgram":
        """With one more input. One that may change by itself is like code: a retry keeps its `version`."""
        versioned = replace(self, input_versions=self.input_versions | {name: version})
        if may_change:
            return replace(versioned, code=self.code | {name: value})
        return replace(versioned, inputs=self.inputs | {name: value})


def package_script(program: Program, args_template: Any, mask: Callable[[Any], Any]) -> PackagedProgram:
    """A script or a module. `args_template` is `args` as it was written, and `mask` is Airflow's."""
    script = program.script
    inputs = {
        "the program": os.path.relpath(script, program.directory) if script else program.target,
        "args": mask(without_try_number(args_template, program.args)),
        "Variables in args": masked_settings(args_template, program.args),
    }
    imports = imports_of(script) if script else [f"{program.target}.__main__"]
    return PackagedProgram(program, inputs, list(imports))


def script_program(
    dag_folder: Path, code: Path | None, script: Any, module: Any, args: Any, env: Any, python: Any
) -> Program:
    if is_unset(script) == is_unset(module):
        raise ConfigurationError("Pass one of script and module.")
    if is_unset(script):
        kind, target, root = "module", str(module), dag_folder
    else:
        file = Path(os.path.normpath(dag_folder / script))
        if not file.is_file():
            raise ConfigurationError(
                f"script must be a file, relative to the DAG file or absolute; {file} is not."
            )
        kind, target, root = "script", str(file), file.parent
    return _program(kind, target, root, code, args, env, python)


def function_program(dag_folder: Path, code: Path | None, name: str, env: Any, python: Any) -> Program:
    return _program("function", f"{name}()", dag_folder, code, None, env, python)


def check_data(program: Program, names: Collection[str], stage: bool) -> None:
    """`names` are those of the task's datasets."""
    used = find_placeholders(program.args)
    asked = {variable for variable in used if variable.startswith(DATASET)}
    if not names and (stage or asked):
        raise ConfigurationError(
            f"The task has no dataset, which stage and ${{{DATASET}}} need. Pass dataset=."
        )
    given = [*map(dataset_variable, names), *([] if UNNAMED in names else [DATASETS])]
    if unset := sorted(asked.difference(given)):
        raise ConfigurationError(
            f"args use ${{{unset[0]}}}, which this task's dataset does not set. {suggest(unset[0], given)}"
        )
    if DATA_DIR in used and not stage:
        raise ConfigurationError(f"args use ${{{DATA_DIR}}}, which is set only with stage=True.")


def check_reads_tables(program_source: str, name: str) -> None:
    """`program_source` is that of a program whose dataset of this name is a table."""
    variable = dataset_variable(name)
    if re.search(rf"({variable}|{DATASETS})\b", program_source) and not re.search(
        r"\bairflow_torch\b|deltalake|_delta\(|[\"']delta[\"']|iceberg", program_source
    ):
        raise ConfigurationError(
            f"The script takes {variable}, which is a table: its folder also holds deleted rows. Pass "
            f"stage=True and read {DATA_DIR}, use a Loader, or read it with the table's own library."
        )


def _program(
    kind: str, target: str, root: Path, code: Path | None, args: Any, env: Any, python: Any
) -> Program:
    return Program(
        kind=kind,
        target=target,
        directory=str(code or root),
        code=str(code) if code else None,
        args=_as_args(args),
        env=_as_env(env),
        python=None if is_unset(python) else str(python),
    )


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


def without_try_number(template: Any, rendered: Any) -> Any:
    """A rendered argument, but with the templates that use the try's number as they were written."""
    return _map_templates(template, rendered, lambda text, item: text if "try_number" in text else item)


def masked_settings(template: Any, rendered: Any) -> list[Any]:
    """What came from Variables such as `max_tokens`, which Airflow takes for secrets."""
    pairs: list[tuple[str, Any]] = []
    _map_templates(template, rendered, lambda text, item: pairs.append((text, item)))
    pattern = re.compile(rf"\bvar\.[^}}]*({_OF_TEXT_MODELS.pattern})", re.IGNORECASE)
    return [item for text, item in pairs if pattern.search(text)]


def env_inputs(template: Any, env: Mapping[str, str], mask: Callable[[Any], Any]) -> dict[str, Any]:
    """A new secret, or the try's number, must not discard a checkpoint. `mask` is Airflow's."""
    env = dict(sorted(env.items()))
    steady = without_try_number(template, env)
    settings = {f"env {name}": mask(value) for name, value in steady.items() if _is_setting(name, value)}
    return {"env": mask(steady), **settings, "Variables in env": masked_settings(template, env)}


def _is_setting(name: str, value: str) -> bool:
    """Whether a variable that Airflow masks by its name is no secret, as TOKENIZER or EOS_TOKEN=</s>."""
    is_token = "token" in name.lower()
    return is_too_short_for_secret(value) or (
        is_token and bool(_OF_TEXT_MODELS.search(name) or not _CREDENTIAL.fullmatch(value))
    )


def _map_templates(template: Any, rendered: Any, change: Callable[[str, Any], Any]) -> Any:
    """`change` gets each template with what it became."""
    if isinstance(rendered, dict):
        templates = template if isinstance(template, dict) else {}
        return {key: _map_templates(templates.get(key), item, change) for key, item in rendered.items()}
    if isinstance(rendered, list | tuple):
        if isinstance(template, list | tuple) and len(template) == len(rendered):
            return [_map_templates(*pair, change) for pair in zip(template, rendered, strict=True)]
        return rendered
    return change(template, rendered) if isinstance(template, str) and is_template(template) else rendered
