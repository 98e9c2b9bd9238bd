import json
import shutil
from pathlib import Path

import pyarrow as pa

from airflow_torch import features, open_dataset
from airflow_torch.cli.main import main
from tests.datasets.test_damage import flip
from tests.support.datasets import write_dataset, write_days
from tests.support.prepare import run_prepare


def test_inspect_describes_a_dataset(tmp_path, capsys):
    uri = write_dataset(tmp_path, {"train": pa.table({"fare\x1b": range(1200)})}).uri

    assert main(["inspect", uri]) == 0
    text = capsys.readouterr().out
    assert "1,200" in text
    assert "\x1b" not in text
    assert main(["inspect", uri, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["rows"], report["schema"]) == ({"train": 1200}, [{"name": "fare\x1b", "type": "int64"}])


def test_inspect_keeps_what_only_programs_read_for_json(tmp_path, capsys):
    rows = write_dataset(tmp_path, {"train": pa.table({"km": range(9)})}, kind="parquet").uri
    uri = run_prepare(tmp_path, rows, features={"profile": features.Numeric("km")})["uri"]

    assert main(["inspect", uri]) == 0
    text = capsys.readouterr().out
    assert "'mean': [4.0]" in text
    assert "input_schema" not in text
    assert main(["inspect", uri, "--json"]) == 0
    assert "input_schema" in json.loads(capsys.readouterr().out)["details"]


def test_inspect_names_a_missing_dataset(tmp_path, capsys):
    assert main(["inspect", str(tmp_path)]) == 1
    assert f"no dataset at {tmp_path}" in capsys.readouterr().err


def test_copy_makes_one_folder_of_a_datasets_parts(tmp_path, capsys):
    dataset, target = write_days(tmp_path / "workspace", [1, 2]), tmp_path / "copy"
    rows, shard = dataset.to_arrow(), Path(dataset.files()[1])

    flip(shard)
    assert main(["copy", dataset.uri, str(target)]) == 1
    assert f"{shard} does not match its checksum" in capsys.readouterr().err
    assert not (target / "manifest.json").exists()
    flip(shard)
    assert main(["copy", dataset.uri, str(target)]) == 0
    assert main(["copy", dataset.uri, str(tmp_path)]) == 1
    assert "is not empty" in capsys.readouterr().err
    assert main(["copy", str(shard), str(tmp_path / "plain")]) == 1
    assert "No operator wrote" in capsys.readouterr().err

    shutil.rmtree(tmp_path / "workspace")
    copied = open_dataset(target)
    assert (copied.to_arrow(), copied.manifest.fingerprint) == (rows, dataset.manifest.fingerprint)


def test_doctor_passes_here(tmp_path, capsys):
    assert main(["doctor", "--workspace", str(tmp_path)]) == 0
    assert "FAIL" not in capsys.readouterr().out


def test_doctor_knows_the_executors_that_lose_the_default_workspace(capsys, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", "KubernetesExecutor")
    assert main(["doctor"]) == 1
    assert "FAIL  workspace  Under KubernetesExecutor a task's disk ends" in capsys.readouterr().out

    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", "LocalExecutor,KubernetesExecutor")
    assert main(["doctor"]) == 0
    assert "Tasks under KubernetesExecutor lose their disk" in capsys.readouterr().out


def test_doctor_says_how_to_fix_each_failure(tmp_path, capsys, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "pyspark_client-4.0.1.dist-info").mkdir()
    (tmp_path / "pyspark_client-4.0.1.dist-info/METADATA").write_text(
        "Name: pyspark-client\nVersion: 4.0.1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))

    assert main(["doctor", "--workspace", str(tmp_path / "file/workspace")]) == 1

    lines = capsys.readouterr().out.splitlines()
    failures = {line.split()[1]: line for line in lines if line.startswith("FAIL")}
    assert failures.keys() == {"java", "pyspark", "workspace"}
    assert "Unset it" in failures["java"]
    assert "pip install --force-reinstall" in failures["pyspark"]
    assert "Set workspace" in failures["workspace"]
