"""The manual against the code, and against itself."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import airflow_torch
from airflow_torch import features, training
from airflow_torch.provider import get_provider_info
from scripts import api_reference
from tests.docs.manual import CHECKOUT, DOCS, PAGES, anchors, links, quoted, rows, samples

SETTINGS = "reference/settings.md"
VARIABLE = re.compile(r"\bAIRFLOW_TORCH_[A-Z_]*[A-Z]\b")
SOURCES = list((CHECKOUT / "airflow_torch").rglob("*.py"))
# Only our own processes read these, so the manual need not list them.
PRIVATE_VARIABLES = {
    f"AIRFLOW_TORCH_{name}"
    for name in ("SETTINGS", "SNAPSHOT", "STATUS", "TOKEN", "GRACE_PERIOD", "GPU_LEASE", "JOB", "SETUP")
}
# Killed and retried by tests/training/integrations/test_guide.py, which takes that page's two blocks.
RUN_ELSEWHERE = {"frameworks#lightning", "frameworks#the-hugging-face-trainer"}


def test_a_test_runs_every_python_block():
    modules = [import_module(f"tests.docs.{file.stem}") for file in Path(__file__).parent.glob("test_*.py")]
    tests = [one for module in modules for name, one in vars(module).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", ()) if mark.name == "samples"]

    assert {name for mark in marks for name in mark.args} | RUN_ELSEWHERE == set(samples())


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme():
    broken = []
    for page in PAGES:
        for link in links(page):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if "://" not in link and (not target.exists() or (anchor and anchor not in anchors(target))):
                broken.append(f"{page.name}: {link}")

    assert broken == []
    assert set(PAGES[1:]) - {CHECKOUT / link for link in links(PAGES[0])} == set()


def test_the_make_targets_exist():
    named = {
        name
        for page in PAGES
        for name in re.findall(r"(?m)(?:`|^)make ([a-z-]+)(?:`|$|  )", page.read_text())
    }

    assert "demo" in named
    assert named - set(re.findall(r"(?m)^([a-z-]+):", (CHECKOUT / "Makefile").read_text())) == set()


def test_the_api_page_is_fresh():
    assert api_reference.PAGE.read_text() == api_reference.page(), "Run: python -m scripts.api_reference"


@pytest.mark.parametrize("lines", [":param a: one", ":param a: one\n:param b: two\n:param gone: three"])
def test_a_docstring_must_describe_just_the_arguments(lines):
    module = ast.parse(f"def f(a, *, b=1): {lines!r}")

    with pytest.raises(api_reference.UndescribedError, match=r"\['(b|gone)'\]"):
        list(api_reference.argument_table(module.body[0], module))


def test_the_api_page_has_every_public_name():
    names = {
        *set(airflow_torch.__all__) - {"errors", "features", "training"},
        *(f"features.{name}" for name in features.__all__),
        *(f"training.{name}" for name in training.__all__),
        *(f"@task.{one['name']}" for one in get_provider_info()["task-decorators"]),
    }

    assert names - set(re.findall(r"(?m)^### `(.*)`$", api_reference.PAGE.read_text())) == set()


@pytest.mark.parametrize(
    "name", [one for one in airflow_torch.__all__ if one.endswith(("Operator", "Sensor"))]
)
def test_all_arguments_but_functions_may_be_templates(name):
    operator = getattr(airflow_torch, name)
    ours = [base for base in operator.__mro__ if base.__module__.startswith("airflow_torch")]
    arguments = [one for base in ours for one in inspect.signature(base.__init__).parameters.values()]
    plain = {one.name for one in arguments if "Callable" not in str(one.annotation)} - {"self", "kwargs"}

    assert plain - set(operator.template_fields) == ({"mode"} if name == "GpuSensor" else set())


def test_the_options_are_the_providers():
    listed = {quoted(row[0])[0] for row in rows(SETTINGS, "airflows-configuration")}

    assert listed == set(get_provider_info()["config"]["airflow_torch"]["options"])


def test_the_variables_are_those_of_the_code():
    def found_in(files):
        return {name for file in files for name in VARIABLE.findall(file.read_text())} - PRIVATE_VARIABLES

    assert found_in([DOCS / SETTINGS]) == found_in(PAGES) == found_in(SOURCES)


@pytest.mark.parametrize("variable", ["AIRFLOW_TORCH_CACHE_SIZE", "AIRFLOW_TORCH_RETRY_SECONDS"])
def test_a_variables_default_is_in_the_module_that_names_it(variable):
    defaults = {quoted(row[0])[0]: row[1].strip("`") for row in rows(SETTINGS, "variables-that-you-may-set")}
    modules = [text for file in SOURCES if variable in (text := file.read_text())]

    assert any(re.search(rf"\b{defaults[variable]}\b", text) for text in modules)
