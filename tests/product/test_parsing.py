import json
import subprocess
import sys

from tests.support.airflow_cli import CHECKOUT

PARSE = """
import json, sys
from airflow.dag_processing.dagbag import DagBag

bag = DagBag(sys.argv[1])
heavy = [name for name in ("torch", "pyspark", "pyarrow", "numpy") if name in sys.modules]
print(json.dumps([sorted(bag.dags), bag.import_errors, heavy]))
"""


def test_parsing_the_examples_imports_nothing_heavy():
    output = subprocess.check_output([sys.executable, "-c", PARSE, CHECKOUT / "dags"], text=True)

    dags, errors, heavy = json.loads(output.splitlines()[-1])
    assert {
        "corpora",
        "drop_in",
        "fashion",
        "flights",
        "flights_predict",
        "ner",
        "on_kubernetes",
        "on_slurm",
        "photos",
        "retrain",
        "sweep",
    } <= set(dags)
    assert (errors, heavy) == ({}, [])


def test_airflow_lists_the_provider():
    output = subprocess.check_output(["airflow", "providers", "list", "--output", "json"], text=True)

    assert "airflow-torch" in [entry["package_name"] for entry in json.loads(output.splitlines()[-1])]
