"""A model's folder says how to use the model and where it came from, and holds no secret."""

import base64
import json
import re
import shutil
import subprocess
import sys
from itertools import count

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from airflow_torch import features, training
from airflow_torch.cli.main import main
from airflow_torch.errors import ConfigurationError, DamagedDataError
from airflow_torch.inference.model_inputs import ModelInputs
from airflow_torch.inference.model_record import ModelRecord
from airflow_torch.inference.provenance import as_plain_data
from airflow_torch.inference.saving import ModelWriter
from airflow_torch.masking import SecretFinder
from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import model_in
from tests.support.prepare import run_prepare
from tests.support.training import Task

SECRET = "k7Qw-93hfPz2mX81"
SCRIPT = """
    import argparse, os
    import torch
    from airflow_torch import training
    from layers import Scaled

    parser = argparse.ArgumentParser()
    for option in ("--factor", "--login"):
        parser.add_argument(option)
    args, unnamed = parser.parse_args(), os.environ["SERVICE_PASSWORD"]

    class Net(torch.nn.Module):
        def __init__(self, features, outputs):
            super().__init__()
            self.line = Scaled(features["x"].width, outputs, float(args.factor))
        def forward(self, x): return self.line(x)
        def upload(self): return unnamed

    with training.start() as run:
        model = run.wrap(Net(run.loader("train", batch_size=2).features, 2))
        run.log(loss=0.5)
        both = lambda model, batch: {"in": batch["x"], "out": model(batch["x"] * 0 + 1)}
        run.save_model(model, build=Net, build_kwargs={"outputs": 2}, predict=both)
        run.log(test_loss=0.75)
        print("expect", model(torch.ones(1)).tolist())
"""
LAYERS = """
from torch import nn
class Scaled(nn.Linear):
    def __init__(self, inputs, outputs, factor):
        super().__init__(inputs, outputs)
        self.factor = factor
    def forward(self, x): return super().forward(x) * self.factor
"""
ELSEWHERE = """
import sys
sys.modules.update(airflow=None, pyspark=None, tests=None)
from airflow_torch import load_predictor
print(load_predictor(sys.argv[1]).predict([{"miles": 2.0}]).to_pylist())
"""


def to_km(batch, factor):
    return {"km": batch["miles"].to_numpy() * factor}


def stored_text(folder):
    """With what is in base64 decoded too."""
    content = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    return content + b"".join(map(base64.b64decode, re.findall(rb'"pickle": ?"([^"]+)"', content)))


def test_a_scripts_model_is_used_and_traced_with_all_else_deleted(tmp_path, capsys):
    work, copy = tmp_path / "work", tmp_path / "copy"
    task = Task(work / "dags", SCRIPT, env={"SERVICE_PASSWORD": SECRET})
    (work / "dags/layers.py").write_text(LAYERS)
    pq.write_table(pa.table({"miles": [1.0, 2.0]}), source := work / "trips.parquet")
    dataset = run_prepare(
        work / "workspace",
        source,
        features={"x": features.Numeric("km", standardize=False)},
        transform=to_km,
        transform_kwargs={"factor": 1.5},
    )
    result = task.run(dataset=dataset, args=["--factor", "3", "--login", f"me:{SECRET}"])
    shutil.copytree(result["output_uri"], copy)
    shutil.rmtree(work)

    assert "WARNING: The model's build, Net, is stored without unnamed: it holds a secret" in task.log
    assert SECRET.encode() not in stored_text(copy)
    served = subprocess.run(
        [sys.executable, "-c", ELSEWHERE, copy], capture_output=True, text=True, check=False
    )
    expected = json.loads(re.search(r"expect (\[.*\])", task.log)[1])
    assert served.stdout.strip() == str([{"in": [3.0], "out": expected}]), served.stderr

    capsys.readouterr()
    assert main(["inspect", str(copy), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    origin = report["provenance"]
    names = {role: one["name"] for role, one in report["functions"].items()}
    assert names == {"build": "Net", "transform": "to_km", "predict": "<lambda>"}
    assert origin["arguments"] == ["--factor", "3", "--login", "me:***"]
    assert (origin["airflow"]["dag"], origin["airflow"]["task"], len(origin["code"])) == ("dag", "train", 32)
    assert origin["metrics"] == {"loss": 0.5, "test_loss": 0.75}
    assert origin["libraries"]["torch"] == torch.__version__
    (data,) = origin["datasets"]
    assert (data["fingerprint"], data["source"]) == (dataset["fingerprint"], [str(source)])
    for option, shown in (([], dataset["fingerprint"]), (["--code"], "class Scaled(nn.Linear):")):
        assert main(["inspect", str(copy / "model.safetensors"), *option]) == 0
        assert shown in capsys.readouterr().out


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_OUTPUT", str(tmp_path))

    def save(model, start_from=None, **arguments):
        with training.start() as run:
            return Location.parse(run.save_model(run.wrap(model, start_from=start_from), **arguments))

    return save


def test_a_wrong_build_costs_no_weights(save, capsys):
    file = save(model := nn.Linear(1, 1), build=nn.Linear)

    assert "is not stored: build must take the fitted features" in capsys.readouterr().out
    training.load_model(again := nn.Linear(1, 1), file.uri)
    assert again.weight.equal(model.weight)
    with pytest.raises(ConfigurationError, match="build must take the fitted features"):
        ModelRecord.read_beside(file).build.check("build")


def test_an_options_secret_is_known_under_any_name(save, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", f"--api-key={SECRET}", "--password", "hunter2222"])
    save(nn.Linear(1, 1), build=lambda _, **given: None, build_kwargs={"a": SECRET, "b": ["hunter2222"]})
    assert not re.search(f"{SECRET}|hunter2222".encode(), stored_text(tmp_path))


def test_the_record_of_other_weights_is_not_used(save, tmp_path):
    weights = save(nn.Linear(1, 1)).read_bytes()
    (file := save(nn.Linear(1, 1), build=lambda _: nn.Linear(1, 1))).write_bytes(weights)
    assert ModelRecord.read_beside(file) == ModelRecord()


def test_the_parent_is_named(save):
    first = save(nn.Linear(1, 1))
    assert ModelRecord.read_beside(save(nn.Linear(1, 1), first.uri)).provenance["parent"] == first.uri


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("Linear(1, 1)", "Linear(1, 2)", DamagedDataError, "does not match its digest"),
        ('"version":', '"version": 2, "was":', ConfigurationError, "version"),
    ],
)
def test_a_changed_record_is_refused(save, tmp_path, old, new, error, message):
    model, file = save(nn.Linear(1, 1), build=lambda _: nn.Linear(1, 1)), tmp_path / "model-record.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(error, match=message):
        ModelRecord.read_beside(model)


def write(folder, number):
    record, inputs = ModelRecord(provenance={"step": number}), ModelInputs(transform=str(number))
    ModelWriter({"weight": torch.full((1, 1), float(number))}).write(
        folder, inputs, record, {f"{number}.txt": b""}
    )


def number_in(folder):
    training.load_model(model := nn.Linear(1, 1, bias=False), folder.uri)
    inputs, record = ModelInputs.read_beside(file := model_in(folder)), ModelRecord.read_beside(file)
    assert model.weight.item() == int(inputs.transform) == record.provenance["step"]
    return record.provenance["step"]


def write_until(writes, folder, number):
    def counted(original):
        def call(*arguments, **named):
            if next(left) <= 0:
                raise KeyboardInterrupt
            return original(*arguments, **named)

        return call

    left = count(writes, -1)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("atomic_write", "upload", "remove"):
            patch.setattr(Location, name, counted(getattr(Location, name)))
        try:
            write(folder, number)
        except KeyboardInterrupt:
            return False
    return True


def test_a_kill_at_any_write_leaves_the_old_model_or_the_new_one(tmp_path):
    seen = set()
    for writes in count():
        write(folder := Location.parse(tmp_path / str(writes)), 1)
        if write_until(writes, folder, 2):
            break
        seen.add(left := number_in(folder))
        write_until(writes, folder, 3)
        assert number_in(folder) in (left, 3)
        write(folder, 4)
        names = {one.name for one in folder.children()}
        assert names == {"model.safetensors", "features.json", "model-record.json", "4.txt"}
    assert seen == {1, 2}


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        (["--api-key", "hunter22", "--lr", "0.001"], ["--api-key", "***", "--lr", "0.001"]),
        (
            ["--db-password=hunter22", "--tokenizer=gpt2-large"],
            ["--db-password=***", "--tokenizer=gpt2-large"],
        ),
        ("https://me:hunter22@host/a?sv=1&sig=abc", "https://me:***@host/a?sv=1&sig=***"),
        (
            {"db": {"password": "hunter22"}, "max_tokens": "100000"},
            {"db": {"password": "***"}, "max_tokens": "100000"},
        ),
        ({"credentials": {"a": "hunter22"}}, {"credentials": "***"}),
        ([float("nan"), object()], [None, "<object>"]),
    ],
)
def test_arguments_lose_their_secrets(given, kept):
    assert as_plain_data(given, SecretFinder()) == kept


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        (["--tracker-token", "123e4567-e89b-12d3-a456-426614174000"], "***"),
        (["--pad-token", "<extra_id_0123456789>"], "<extra_id_0123456789>"),
        (["--header", "Authorization: Bearer abcdefabcdef123456"], "Authorization: Bearer ***"),
        (["--db", '{"user": "maria", "password": "hunter 22"}'], '{"user": "maria", "password": "***"}'),
        (["--db", "{'api_key': 'hunter22'}"], "{'api_key': '***'}"),
    ],
)
def test_a_secret_inside_an_argument_is_masked(arguments, kept):
    assert as_plain_data(arguments, SecretFinder()) == [arguments[0], kept]
