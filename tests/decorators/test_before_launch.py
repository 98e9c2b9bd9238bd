"""What the task makes of a function, and what a node makes of that, with no torchrun between them."""

import subprocess
import sys
from pathlib import Path

import pendulum
import pyarrow as pa
import pytest
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.log import mask_secret

from airflow_torch.errors import ConfigurationError
from airflow_torch.launch.attempt import named_inputs
from airflow_torch.launch.code_snapshot import listing_for_other_hosts, take_snapshot
from airflow_torch.packaging.bundle import unpack
from airflow_torch.workspace.layout import REMOVED_NAME
from tests.support.airflow_cli import CHECKOUT
from tests.support.datasets import write_dataset

LOAD = """
import sys
from pathlib import Path
from airflow_torch.packaging.call import load_call
sys.excepthook = __import__("traceback").print_exception
print(load_call(Path(sys.argv[1]))())
"""


def inputs_of(operator, context):
    work = operator._package_program(context)
    inputs = named_inputs(work, listing_for_other_hosts(work.program))
    return inputs.not_in_snapshot | inputs.in_snapshot


@pytest.fixture
def on_bare_node(tmp_path, rendered):
    """Calls the function under a Python with no library at all, where the DAG file is not."""

    def run(call, python=None, **context):
        operator, context = rendered(call, **context)
        work = operator._package_program(context)
        program = work.program
        unpack(take_snapshot(program, listing_for_other_hosts(program), work.files), tmp_path / "node")
        (tmp_path / "dags/dag.py").unlink()
        if python:
            (tmp_path / "node" / program.target / "python.txt").write_text(python)
        command = [sys.executable, "-S", "-c", LOAD, tmp_path / "node" / program.target]
        return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)

    return run


def test_arguments_and_context_arrive_as_plain_data(dag_file, on_bare_node):
    dag = dag_file("""
        @task.torchrun
        def train(first, task, ds, ts=None, *, logical_date, **rest):
            return first, task, ds, ts, logical_date.isoformat(), rest
    """)
    context = {"ds": "2026-01-02", "logical_date": pendulum.datetime(2026, 1, 2), "params": {"n": 3}}

    done = on_bare_node(lambda: dag.train(["{{ params.n }}", "\n"], task="ner"), try_number=2, **context)

    rest = {"params": {"n": 3}, "run_id": "run", "try_number": 2}
    expected = ["3", "\n"], "ner", "2026-01-02", None, "2026-01-02T00:00:00+00:00", rest
    assert done.stdout.strip() == repr(expected), done.stderr


def test_the_dag_files_classes_reach_spawned_processes_and_come_back(dag_file, on_bare_node):
    dag = dag_file("""
        class Box:
            def __init__(self, n): self.n = n

        @task.torchrun
        def train():
            import multiprocessing
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                box = pool.apply(lambda box: Box(box.n + 1), [Box(1)])
            return type(box) is Box, box.n
    """)
    done = on_bare_node(dag.train)
    assert done.stdout.strip() == "(True, 2)", done.stderr


def test_a_traceback_shows_the_dag_files_lines_and_no_other_line_travels(dag_file, on_bare_node, tmp_path):
    dag = dag_file("""
        UNUSED = "stays at home"
        def check(n): raise ValueError(n)  # the helper's line

        @task.torchrun
        def train():
            check(1 + 1)
    """)
    said = on_bare_node(dag.train).stderr
    assert 'dag.py", line 8, in train\n    check(1 + 1)' in said
    assert "# the helper's line" in said
    assert b"stays at home" not in (tmp_path / "node/train()/call.pickle").read_bytes()


def test_another_python_version_is_refused_before_any_bytecode_runs(dag_file, on_bare_node):
    dag = dag_file("@task.torchrun\ndef train(): pass")
    assert "Set python to a 3.0 interpreter" in on_bare_node(dag.train, python="3.0").stderr


def test_which_changes_start_afresh(dag_file, rendered, tmp_path):
    source = """
        RATE = 1
        @task.torchrun(code="lib")
        def train(settings, tokenizer="a", params=None, try_number=None):
            import only_on_ranks
            return RATE
    """
    (library := tmp_path / "dags/lib/only_on_ranks.py").parent.mkdir(parents=True)
    library.write_text("raise SystemExit")
    mask_secret("dummy-one")
    mask_secret("dummy-two")

    def inputs(source=source, key="dummy-one", kwargs=None, **context):
        settings = {"url": f"db://me:{key}@db", "tags": ["try {{ ti.try_number }}"]}
        operator, context = rendered(lambda: dag_file(source).train(settings, **kwargs or {}), **context)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(library.parent)
            return inputs_of(operator, context)

    def changed(**changes):
        return [name for name, value in inputs(**changes).items() if value != first[name]]

    first = inputs()
    assert changed(source="\n\n" + source, key="dummy-two", try_number=2) == []
    assert changed(source=source.replace("RATE = 1", "RATE = 2")) == ["function"]
    assert changed(params={"epochs": 2}) == ["arguments"]
    assert inputs(kwargs={"tokenizer": "bert-base-cased"}) != inputs(kwargs={"tokenizer": "roberta-base"})
    library.write_text("raise SystemExit(1)")
    assert changed() == ["code/only_on_ranks.py", "module only_on_ranks"]


def test_an_edit_to_an_imported_module_starts_afresh(dag_file, rendered, tmp_path):
    dag = dag_file("""
        @task.torchrun
        def train():
            import json, torch.nn, airflow_torch, nowhere, own_nets
            from own_package.inner import layers
    """)
    (tmp_path / "dags/own_package/inner").mkdir(parents=True)
    files = ["own_nets.py", "own_package/__init__.py", "own_package/inner/layers.py"]

    def digests(source):
        for file in files:
            (tmp_path / "dags" / file).write_text(source)
        operator, context = rendered(dag.train)
        return {name: value for name, value in inputs_of(operator, context).items() if "module" in name}

    before, after = digests("raise SystemExit"), digests("raise SystemExit(1)")
    assert list(before) == ["module own_nets", "module own_package", "module own_package.inner.layers"]
    assert not before.items() & after.items()


def test_a_dataset_among_the_arguments_counts_by_its_fingerprint(dag_file, rendered):
    dag = dag_file("@task.torchrun\ndef train(data): pass")

    def inputs(**changes):
        result = {"version": 1, "uri": "/a", "fingerprint": "f", "rows": {"train": 1}, "reused": False}
        operator, context = rendered(lambda: dag.train([result | changes]))
        return inputs_of(operator, context)

    assert inputs() == inputs(reused=True, uri="/b")
    assert inputs(fingerprint="g") != inputs() != inputs(rate=2)


def test_a_text_models_tokens_are_no_secrets_and_a_services_are(dag_file, rendered):
    plain = ["pad_token", "eos_token", "token_column", "token_type_ids", "hf_tokenizer", "special_tokens"]
    secret = ["token", "hf_tokens", "API_TOKENS", "access_token_id", "metamask_token"]
    dag = dag_file("@task.torchrun\ndef train(**more): pass")

    operator, context = rendered(lambda: dag.train(**{name: f"dummy-{name}" for name in plain + secret}))

    assert set(operator._package_program(context).secrets) == {f"dummy-{name}" for name in secret}


def test_the_nodes_learn_the_secrets_among_the_arguments(dag_file, rendered):
    dag = dag_file("@task.torchrun\ndef train(password, tokenizer, more): pass")
    mask_secret("dummy-known-secret")
    more = {"db": [{"api_key": "dummy-key", "url": "db://dummy-known-secret@db"}], "name": "no secret here"}

    operator, context = rendered(lambda: dag.train("dummy-password", "bert-base-cased", more))

    assert set(operator._package_program(context).secrets) == {
        "dummy-password",
        "dummy-key",
        "dummy-known-secret",
    }


def test_a_dataset_among_the_arguments_is_held_against_cleanup(dag_file, rendered, tmp_path):
    uri = write_dataset(tmp_path / "workspace", {"train": pa.table({"n": [1]})}).uri
    Path(uri, REMOVED_NAME).touch()  # only a task that holds a dataset looks for this
    operator, context = rendered(
        lambda: dag_file("@task.torchrun\ndef train(data): pass").train({"uri": uri})
    )

    with pytest.raises(AirflowFailException, match="A cleanup has removed"):
        operator.execute(context)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def train(ti, conn=None): pass", "asks for conn, ti of Airflow's context"),
        ("def train(ds): pass", "missing a required argument: 'ds'.*logical date"),
        ("async def train(): pass", "needs a plain function"),
        ("def train(): yield", "needs a plain function"),
        (
            "def train(): return V\nfrom airflow.sdk import Variable as V",
            r"global 'V' of train\(\).*no Airflow",
        ),
        ("def train(): return BIG\nBIG = bytes(33 << 20)", "at most 32 MiB"),
    ],
)
def test_what_cannot_run_fails_without_retries(dag_file, rendered, source, words):
    operator, context = rendered(dag_file(f"@task.torchrun\n{source}").train)
    with pytest.raises(AirflowFailException, match=words):
        operator.execute(context)


def test_the_decorator_takes_the_operators_arguments_but_no_script(dag_file, rendered):
    dag = dag_file("@task.torchrun(nnodes='{{ 1 + 1 }}')\ndef train() -> float: pass")
    defaults = {"script": "other.py", "args": ["--other"], "launcher": "spark"}

    operator, _ = rendered(dag.train.override(max_restarts=3), default_args=defaults)

    assert (operator.nnodes, operator.launcher, operator.max_restarts) == ("2", "spark", 3)
    assert (operator.script, operator.args, operator.multiple_outputs) == (None, None, True)
    with pytest.raises(ConfigurationError, match="takes no script"):
        rendered(dag.train.override(script="train.py"))
