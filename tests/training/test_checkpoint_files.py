"""What a checkpoint's files hold and outlast, on one rank."""

import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from airflow_torch import training
from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location
from airflow_torch.training.checkpoint import format_v2
from airflow_torch.training.checkpoint.store import read_receipt, write_receipt
from tests.scripts.adapters import train


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_OUTPUT", str(tmp_path))
    monkeypatch.setenv("AIRFLOW_TORCH_CHECKPOINTS", str(tmp_path / "checkpoints"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return tmp_path / "checkpoints"


def files_in(folder, pattern="*"):
    return sorted(file for child in folder.glob(pattern) for file in child.rglob("*") if file.is_file())


def frozen_steps(folder):
    return sorted(int(child.name.rpartition("-")[2]) for child in folder.glob("frozen-*"))


def saved_and_resumed(make):
    """`make` gives the objects, from a seed."""
    for seed in (1, 2):
        with training.start(seed=seed) as run:
            run.resume(**(objects := make(seed)))
            run.checkpoint()
    return objects


def test_frozen_weights_are_written_once_also_across_a_resume(folder):
    train(2)
    assert train(5) == 2

    assert frozen_steps(folder) == [1]
    last, base = (sum(file.stat().st_size for file in files_in(folder, one)) for one in ("*-5", "frozen-*"))
    assert last < 0.05 * base / 2
    assert train(5) == 5


def test_a_frozen_weight_that_changes_is_saved_and_its_old_files_go(folder):
    changes = {3, 4}
    for steps in range(1, 8):
        assert train(steps, changes, keep=2) == (steps - 1 or None)
    assert frozen_steps(folder) == [4]


def test_a_moving_average_is_not_stored_as_frozen_again_and_again(folder):
    train(6, changes=range(9), keep=2)

    assert frozen_steps(folder) == []
    assert train(6, changes=range(9)) == 6


def test_a_flipped_bit_in_any_file_costs_one_checkpoint_at_most(tmp_path, folder):
    train(2)
    shutil.copytree(folder, tmp_path / "intact")
    chance = random.Random(0)
    for file in files_in(folder):
        content = file.read_bytes()
        version = content.find(b'"version": 2') + len('"version": ')
        for position in {0, 9, version, len(content) - 1, *chance.sample(range(len(content)), 3)}:
            file.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
            assert train(0) == (1 if file.parent.name.endswith("step-2") else 2), (file, position)
            shutil.copytree(tmp_path / "intact", folder, dirs_exist_ok=True)


def test_a_damaged_copy_of_frozen_weights_is_replaced(folder, capsys):
    train(1)
    [file] = folder.glob("frozen-*/*.safetensors")
    file.unlink()

    assert train(3, keep=1) == 1
    assert f"{file} is missing. Reading its other copy." in capsys.readouterr().out
    assert frozen_steps(folder) == [2]


@pytest.mark.slow
def test_a_kill_at_any_moment_of_a_save_leaves_a_checkpoint(tmp_path):
    command = [sys.executable, "-m", "tests.scripts.adapters", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True, text=True)

    resumed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith("outcome")]
    assert len(resumed) > 20
    assert resumed == sorted(resumed)
    assert set(resumed) == {"1", "2"}


def test_a_resume_uses_no_unpickler_that_can_run_code(monkeypatch):
    train(1)
    real = torch.load
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    monkeypatch.setattr(
        torch, "load", lambda *a, weights_only, **k: weights_only and real(*a, weights_only=True, **k)
    )

    assert train(0) == 1


def test_a_later_format_asks_for_an_upgrade(folder):
    train(1)
    [file] = map(Location.parse, folder.glob("*/rank-0-of-1.json"))
    write_receipt(file, read_receipt(file, 2) | {"version": 3})

    with pytest.raises(ConfigurationError, match="Upgrade airflow-torch"):
        train(0)


def test_a_large_tensor_is_cut_into_files_that_torch_reads_too(folder, monkeypatch):
    monkeypatch.setattr(format_v2, "FILE_BYTES", 1000)

    def make(seed):
        torch.manual_seed(seed)
        return {"model": nn.Linear(30, 50)}

    expected = make(1)["model"].weight
    assert saved_and_resumed(make)["model"].weight.equal(expected)
    assert max(file.stat().st_size for file in folder.glob("*/*-0000[2-9].safetensors")) < 1300
    state = {"model.weight": torch.empty(50, 30)}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(max(folder.iterdir()))), no_dist=True)
    assert state["model.weight"].equal(expected)


def test_a_tensor_that_grows_in_place_is_saved_again():
    with training.start() as run:
        run.resume(notes={"seen": (seen := torch.ones(4))})
        run.checkpoint()
        seen.resize_(100).fill_(2)
        run.step()
        run.checkpoint()
    with training.start() as run:
        run.resume(notes=(notes := {}))

    assert notes["seen"].tolist() == [2] * 100


def test_odd_tensors_come_back_and_a_tied_weight_is_stored_once(folder):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Embedding(500, 100), nn.Linear(100, 500), nn.Conv2d(2, 3, 2), nn.BatchNorm1d(2)
        )
        model[1].weight = model[0].weight
        square = torch.randn(4, 4)
        notes = {
            "views": [square, square.T, square[1:], torch.randn(10**6)[:2], torch.randn(1).expand(3)],
            "kinds": [
                torch.randn(2, dtype=torch.cdouble),
                torch.randn(3).to_sparse(),
                square.bfloat16(),
                square > 0,
            ],
            "sizes": (torch.empty(0, 3), torch.randn(())),
            "a.b": torch.randn(1),
            "a": {"b": torch.randn(1)},
        }
        return {"model": model.to(memory_format=torch.channels_last), "notes": notes}

    found, expected = saved_and_resumed(make), make(1)

    torch.testing.assert_close(found["notes"], expected["notes"], rtol=0, atol=0)
    torch.testing.assert_close(found["model"].state_dict(), expected["model"].state_dict(), rtol=0, atol=0)
    assert sum(file.stat().st_size for file in files_in(folder, "*-00000001-*")) < 1.2 * 500 * 100 * 4
