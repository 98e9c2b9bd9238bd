import importlib
import subprocess
import sys
import threading

import pytest

from airflow_torch.errors import ConfigurationError
from airflow_torch.packaging import pickling
from airflow_torch.packaging.imports import importable

CALL = """
import sys
sys.modules["airflow"] = None
from airflow_torch.packaging import imports, pickling
with imports.importable(sys.argv[1] if sys.argv[1:] else None):
    print(pickling.loads(sys.stdin.buffer.read())(1))
"""


@pytest.fixture
def load_dag(tmp_path):
    def load(**files):
        for name, text in files.items():
            file = tmp_path / f"{name.replace('__', '/')}.py"
            file.parent.mkdir(exist_ok=True)
            file.write_text(text)
        with importable(tmp_path):
            return importlib.import_module("dag")

    yield load
    for name in ("dag", "beside", "model", "model.net"):
        sys.modules.pop(name, None)


def call_elsewhere(content, *code):
    return subprocess.check_output([sys.executable, "-c", CALL, *code], input=content).strip()


def test_a_dag_function_and_its_helpers_travel_by_value(load_dag):
    dag = load_dag(
        dag="import beside\nfrom beside import Add\ndef run(x): return Add().to(beside.double(x))",
        beside="import functools\n@functools.cache\ndef double(x): return 2 * x\n"
        "class Add:\n def to(self, x): return x + 40",
    )
    assert call_elsewhere(pickling.dumps(dag.run)) == b"42"


def test_modules_in_the_code_folder_travel_by_name(load_dag, tmp_path):
    dag = load_dag(
        dag="from model.net import locked\ndef run(x): return locked(x)",
        model__net="import threading\nLOCK = threading.Lock()\ndef locked(x):\n with LOCK: return x + 1",
    )
    assert call_elsewhere(pickling.dumps(dag.run, code=tmp_path / "model"), tmp_path / "model") == b"2"
    with pytest.raises(ConfigurationError, match=r"the global 'LOCK' of locked\(\) is a lock"):
        pickling.dumps(dag.run)


def test_what_cannot_travel_is_named(load_dag):
    dag = load_dag(dag="from airflow.sdk import Variable\ndef run(x): return Variable.get(x)")
    with pytest.raises(ConfigurationError, match=r"global 'Variable' of run\(\).*no Airflow"):
        pickling.dumps(dag.run)
    guard = threading.Lock()
    with pytest.raises(ConfigurationError, match="variable 'guard'"):
        pickling.dumps([lambda: guard])


def test_a_function_keeps_its_file_name_for_tracebacks():
    assert pickling.loads(pickling.dumps(lambda: None)).__code__.co_filename == __file__
