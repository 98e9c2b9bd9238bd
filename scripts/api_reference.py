"""Writes docs/reference/api.md from the public names' signatures and docstrings.

It reads the source and imports none of it: Lightning and transformers alone would take many seconds.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]
PAGE = CHECKOUT / "docs/reference/api.md"

_TOP = """\
# API

<!-- Made by `python -m scripts.api_reference`. Edit the docstrings, not this page. -->

Every name is imported from `airflow_torch`, as in `from airflow_torch import PrepareOperator, features`.
What is not on this page is private. See also [what tasks return](results.md) and [the settings](settings.md).

Operators take Airflow's own arguments too. Ours are passed by keyword. All but functions and the sensor's
`mode` may hold templates, as may the fields of features, launchers and strategies.
"""
_COMMON = "[the common arguments](#common-arguments)"
_INHERITED = {
    "WorkspaceOperator": f"It also takes {_COMMON}.",
    "SourceOperator": f"It also takes [the source arguments](#source-arguments) and {_COMMON}.",
}
_LOADERS_OWN = (
    "sampler",
    "dataset_uri",
    "manifest",
    "is_in_epoch",
    "checkpoint_state",
    "finish_resumed_epoch",
    "all_batches",
    "has_version_1_order",
    "resume_version_1_order",
)
_FIELD = re.compile(r"^:(param|raises) (\w+): (.*(?:\n +.*)*)", re.MULTILINE)


@dataclass(frozen=True)
class Entry:
    """One heading of the page.

    `place` is "module:name", in any module that defines or imports the name; "" is the package itself.
    `members` is the prefix that its methods are listed under, if they are.
    """

    title: str
    place: str
    text: str = ""  # in place of the docstring's
    members: str = ""
    private: tuple[str, ...] = ()
    is_returned: bool = False  # users never construct it


def _plain(module: str, *names: str, prefix: str = "") -> list[Entry]:
    return [Entry(f"`{prefix}{name}`", f"{module}:{name}") for name in names]


SECTIONS = {
    "Tasks": [
        Entry("Common arguments", "operators.base:WorkspaceOperator", "Every operator takes these."),
        Entry(
            "Source arguments",
            "operators.source:SourceOperator",
            "`RepartitionOperator` and `PredictOperator` take these.",
        ),
        *_plain("", "RepartitionOperator", "PrepareOperator", "TorchrunOperator"),
        Entry("`@task.torchrun`", "decorators.torchrun:torchrun_task"),
        *_plain("", "PredictOperator", "PublishOperator", "CleanupOperator", "GpuSensor"),
    ],
    "Features": _plain(
        "features",
        "Feature",
        "Numeric",
        "Categorical",
        "Label",
        "Tokens",
        "Text",
        "Image",
        "Column",
        prefix="features.",
    ),
    "Launchers": _plain("", "Slurm", "Kubernetes"),
    "Strategies": _plain("", "ParameterAveraging", "ParameterSharing"),
    "Training": [
        *_plain("training", "start", prefix="training."),
        Entry("`training.Run`", "training:Run", members="run", is_returned=True),
        Entry("`training.Loader`", "training:Loader", members="loader", private=_LOADERS_OWN),
        Entry("`training.ResumableLoader`", "training:ResumableLoader", is_returned=True),
        *_plain("training", "active_listener", "BatchInfo", prefix="training."),
        *_plain("training", "load_model", prefix="training."),
        *_plain("training.lightning", "AirflowCallback", prefix="training.lightning."),
        *_plain("training.huggingface", "AirflowCallback", prefix="training.huggingface."),
    ],
    "Datasets": [
        *_plain("", "open_dataset"),
        Entry(
            "A dataset",
            "datasets.dataset:Dataset",
            members="dataset",
            private=("shards", "readers", "blocks"),
            is_returned=True,
        ),
    ],
    "Serving": [
        *_plain("", "load_predictor"),
        Entry(
            "A predictor",
            "inference.predictor:Predictor",
            members="predictor",
            private=("score",),
            is_returned=True,
        ),
    ],
    "Spark and GPUs": [
        Entry("`SparkTorchHook`", ":SparkTorchHook", members="hook", private=("settings",)),
        Entry("A GPU", "gpu.devices:Gpu", is_returned=True),
    ],
}

Definition = ast.ClassDef | ast.FunctionDef


class UndescribedError(Exception):
    """A docstring does not match its signature."""


def page() -> str:
    parts = [_TOP.rstrip()]
    for section, entries in SECTIONS.items():
        parts.append(f"## {section}")
        for entry in entries:
            parts.extend(_entry(entry))
    return "\n\n".join([*parts, *_errors()]) + "\n"


def _module(name: str) -> ast.Module:
    path = CHECKOUT.joinpath("airflow_torch", *name.split("."))
    package = path / "__init__.py"
    return ast.parse((package if package.exists() else path.with_suffix(".py")).read_text())


def _find_definition(module_name: str, name: str) -> tuple[Definition, ast.Module]:
    """Follows imports, so that the page does not depend on where a public name is defined."""
    module = _module(module_name)
    for node in module.body:
        if isinstance(node, Definition) and node.name == name:
            return node, module
    for line in ast.walk(module):
        if isinstance(line, ast.ImportFrom) and line.module and name in (one.name for one in line.names):
            return _find_definition(line.module.removeprefix("airflow_torch."), name)
    raise LookupError(f"airflow_torch.{module_name} neither defines nor imports {name}. Correct SECTIONS.")


def _entry(entry: Entry) -> Iterator[str]:
    node, module = _find_definition(*entry.place.split(":"))
    yield f"### {entry.title}"
    yield entry.text or _prose(node)
    if entry.is_returned:
        if fields := _fields(node):
            yield _table(
                ["Field", "Meaning"], [[f"`{n}`", text] for n, text in _described(node, fields).items()]
            )
    else:
        yield from argument_table(node, module)
    if isinstance(node, ast.ClassDef) and not entry.text:
        yield from filter(None, (_INHERITED.get(ast.unparse(base)) for base in node.bases))
    for method in node.body if entry.members else ():
        if isinstance(method, ast.FunctionDef) and method.name[0] != "_" and method.name not in entry.private:
            is_property = any("property" in ast.unparse(one) for one in method.decorator_list)
            yield f"#### `{entry.members}.{method.name}{'' if is_property else '()'}`"
            yield _prose(method)
            yield from argument_table(method, module)


def _prose(node: Definition) -> str:
    if not (docstring := ast.get_docstring(node)):
        raise UndescribedError(f"{node.name} is public, and has no docstring.")
    raised = [
        f"Raises `{name}` if {text}." for kind, name, text in _FIELD.findall(docstring) if kind == "raises"
    ]
    return "\n".join([_FIELD.sub("", docstring).strip(), *raised])


def argument_table(node: Definition, module: ast.Module) -> Iterator[str]:
    arguments = _arguments(node)
    if ":param kwargs:" not in (ast.get_docstring(node) or ""):
        arguments.pop("**kwargs", None)  # they go to the base class
    texts = _described(node, arguments)
    rows = [[f"`{name}`", _default(name, value, module), texts[name]] for name, value in arguments.items()]
    if rows:
        yield _table(["Argument", "Default", "Meaning"], rows)


def _described(node: Definition, names: dict[str, ast.expr | None]) -> dict[str, str]:
    found = _FIELD.findall(ast.get_docstring(node) or "")
    texts = {name: " ".join(text.split()) for kind, name, text in found if kind == "param"}
    if odd := texts.keys() ^ {name.lstrip("*") for name in names}:
        raise UndescribedError(f"The arguments and the :param lines of {node.name} differ in {sorted(odd)}.")
    return {name: texts[name.lstrip("*")] for name in names}


def _arguments(node: Definition) -> dict[str, ast.expr | None]:
    """Each with its default."""
    if isinstance(node, ast.ClassDef):
        constructors = [
            one for one in node.body if isinstance(one, ast.FunctionDef) and one.name == "__init__"
        ]
        return _arguments(constructors[0]) if constructors else _fields(node)
    given = node.args
    positional = [one.arg for one in (*given.posonlyargs, *given.args) if one.arg != "self"]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    return {
        **dict(zip(positional, defaults, strict=True)),
        **({f"*{given.vararg.arg}": None} if given.vararg else {}),
        **{one.arg: default for one, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)},
        **({f"**{given.kwarg.arg}": None} if given.kwarg else {}),
    }


def _fields(node: Definition) -> dict[str, ast.expr | None]:
    return {
        ast.unparse(line.target): line.value
        for line in node.body
        if isinstance(line, ast.AnnAssign) and not re.match("ClassVar|KW_ONLY", ast.unparse(line.annotation))
    }


def _default(name: str, value: ast.expr | None, module: ast.Module) -> str:
    if value is None:
        return "" if name.startswith("*") else "required"
    return "`" + ast.unparse(_find_constant(ast.unparse(value), module) or value).replace("'", '"') + "`"


def _find_constant(name: str, module: ast.Module) -> ast.expr | None:
    """Its value, if the module assigns it or imports it from another of ours."""
    for line in module.body:
        if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == name:
            return line.value
        if isinstance(line, ast.ImportFrom) and name in (one.name for one in line.names):
            package, _, source = (line.module or "").partition(".")
            return _find_constant(name, _module(source)) if package == "airflow_torch" else None
    return None


def _errors() -> Iterator[str]:
    module = _module("errors")
    rows = [
        [f"`{node.name}`", ", ".join(f"`{ast.unparse(base)}`" for base in node.bases), _prose(node)]
        for node in module.body
        if isinstance(node, ast.ClassDef)
    ]
    yield "## Errors"
    yield "They are in `airflow_torch.errors`. Airflow's retry policies can match on them."
    yield _table(["Error", "A kind of", "Meaning"], rows)


def _table(header: list[str], rows: list[list[str]]) -> str:
    head, *body = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]
    )
    return "\n".join([head, "|---" * len(header) + "|", *body])


if __name__ == "__main__":
    PAGE.write_text(page())
