"""The rules of checkpoints, on one rank in this process."""

import collections
import gc
import itertools
import json
import multiprocessing
import os
import signal
import threading
import time
from datetime import timedelta

import psutil
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

from airflow_torch import training
from airflow_torch.errors import ConfigurationError, DamagedDataError, NonFiniteLossError, SignalError
from airflow_torch.rank.status import rank_status
from airflow_torch.settings.environment import RunSettings
from airflow_torch.storage.hashing import file_checksum
from airflow_torch.storage.location import Location
from airflow_torch.training import fits
from airflow_torch.training.checkpoint.store import read_receipt, write_receipt
from tests.support.training import regression_dataset

FILES = ["shared.pt", "rank-0.pt", "rank-0-00001.safetensors", "rank-0-of-1.json"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_TORCH_OUTPUT", str(tmp_path))
    monkeypatch.setenv("AIRFLOW_TORCH_CHECKPOINTS", str(tmp_path / "checkpoints"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return tmp_path / "checkpoints"


def train(steps, after_step=lambda run, model: run.checkpoint(every=1), loss_at=lambda step: 1.0):
    """The weight counts the steps."""
    with training.start() as run:
        model = run.wrap(torch.nn.Linear(1, 1, bias=False))
        torch.nn.init.zeros_(model.module.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        resumed = run.resume(model=model, optimizer=optimizer)
        while run.global_step < steps:
            run.backward(-model(torch.ones(1)).sum() * loss_at(run.global_step + 1))
            run.step(optimizer)
            after_step(run, model)
        return resumed, model.module.weight.item()


def saved_steps(folder):
    return sorted(
        int(receipt.parent.name.rpartition("-")[2]) for receipt in folder.glob("*/rank-0-of-1.json")
    )


def test_the_last_few_and_the_best_are_kept_across_a_resume(folder):
    def score(run, model):
        run.log(accuracy=-abs(run.global_step - 3))
        run.checkpoint(keep=2, best="accuracy", mode="max")
        if run.global_step == 9:
            run.restore_best()

    (folder / "mine").mkdir(parents=True)
    train(6, score)

    assert train(9, score) == (6, 3.0)
    assert saved_steps(folder) == [3, 8, 9]
    assert (folder / "mine").exists()


def test_a_non_finite_loss_is_reported_and_never_saved(folder):
    with pytest.raises(NonFiniteLossError, match="loss of step 5 on rank 0"):
        train(20, loss_at=lambda step: float("nan") if step == 5 else 1.0)

    assert train(0) == (4, 4.0)


def test_nan_weights_are_not_saved_even_before_the_loss_shows_them():
    def spoil(run, model):
        if run.global_step == 3:
            model.module.weight.data.fill_(float("nan"))
        run.checkpoint()

    with pytest.raises(NonFiniteLossError, match=r"'model\.weight' hold NaN"):
        train(3, spoil)

    assert train(0) == (2, 2.0)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_bytes(b"{")])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(folder, capsys, name, damage):
    train(4)
    damage(max(folder.iterdir()) / name)

    assert train(0) == (3, 3.0)
    assert "WARNING: The checkpoint of step 4 is damaged" in capsys.readouterr().out


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("steps", [2, 5])
def test_if_none_loads_it_fails_and_deletes_nothing(folder, name, steps):
    train(steps)
    for file in folder.glob(f"*/{name}"):
        file.unlink()
    before = set(folder.rglob("*"))

    with pytest.raises(DamagedDataError, match=rf'{folder}, and none of them loads. Step {steps}.*"never"'):
        train(9)

    assert set(folder.rglob("*")) == before


def test_a_first_save_that_was_cut_off_is_no_checkpoint(folder):
    for _ in range(2):
        assert train(1) == (None, 1.0)
        next(folder.glob("*/rank-0-of-1.json")).unlink()


class Planted:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_a_resume_runs_no_code_from_a_checkpoint(tmp_path, folder):
    train(1)
    [file] = folder.glob("*/shared.pt")
    torch.save(torch.load(file) | {"metrics": {"loss": Planted(tmp_path / "ran")}}, file)
    receipt = read_receipt(place := Location.parse(file.with_name("rank-0-of-1.json")), 2)
    next(one for one in receipt["files"] if one["name"] == file.name)["checksum"] = file_checksum(file)
    write_receipt(place, receipt)

    with pytest.raises(DamagedDataError, match=r"shared\.pt cannot be loaded .*mkdir"):
        train(0)

    assert not (tmp_path / "ran").exists()


class Tally:
    def __init__(self):
        self.count = 0


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, Tally()], r"notes\['odd'\]\[1\] is a \S*Tally.*add_safe_globals"),
        (collections.defaultdict(Tally), r"the default of notes\['odd'\] is \S*Tally"),
        (lambda: 0, "notes cannot be stored"),
    ],
)
def test_the_first_save_refuses_what_a_resume_could_not_load(folder, value, message):
    with training.start() as run:
        run.resume(notes={"odd": value})
        with pytest.raises(ConfigurationError, match=message):
            run.checkpoint()

    assert saved_steps(folder) == []


def test_plain_containers_and_a_class_that_is_vouched_for_come_back():
    for tries in (1, 2):
        notes = {"own": Tally(), "last": collections.deque(maxlen=1), "lists": collections.defaultdict(list)}
        with torch.serialization.safe_globals([Tally]), training.start() as run:
            run.resume(notes=notes)
            notes["own"].count += 1
            notes["last"].append(tries)
            notes["lists"][tries].append(tries)
            run.checkpoint()

    assert (notes["own"].count, list(notes["last"]), notes["lists"]) == (2, [2], {1: [1], 2: [2]})


@pytest.mark.parametrize("has_folder", [True, False])
@pytest.mark.parametrize(("order", "step"), [(["restore", "save"], 2), (["save", "restore"], 4)])
def test_the_metrics_are_those_of_the_saved_weights(tmp_path, monkeypatch, has_folder, order, step):
    def score(run, model):
        run.log(error=abs(run.global_step - 2), weight=run.global_step)
        run.checkpoint(best="error", keep=1)
        for call in order if run.global_step == 4 else ():
            run.restore_best() if call == "restore" else run.save_model(model)
            run.log(afterwards=7)

    if not has_folder:
        monkeypatch.delenv("AIRFLOW_TORCH_CHECKPOINTS")

    train(4, score)

    assert load_file(tmp_path / "model.safetensors")["weight"].item() == step
    assert rank_status.result["metrics"] == {"error": step - 2, "weight": step, "afterwards": 7}
    assert not list(tmp_path.glob("checkpoints-*"))


def test_a_retry_reports_the_best_of_the_try_before():
    def score(run, model):
        run.log(error=abs(run.global_step - 2))
        run.checkpoint(best="error")
        if run.global_step == 6:
            run.restore_best()

    train(4, score)

    assert train(6, score) == (4, 2.0)
    assert rank_status.result["metrics"] == {"error": 0}


def test_a_later_training_keeps_the_model_of_an_earlier_one(tmp_path, folder, monkeypatch):
    settings = RunSettings(str(tmp_path), str(tmp_path), str(folder), attempt=1, use_gpus=False)
    monkeypatch.setenv("AIRFLOW_TORCH_SETTINGS", settings.to_json())
    monkeypatch.setattr(fits, "_numbers", itertools.count(1))
    (tmp_path / "owner.json").write_text(json.dumps({"attempt": 1}))

    for steps in (1, 2, 3):
        train(steps, lambda run, model: run.save_model(model))

    saved = [load_file(tmp_path / name / "model.safetensors") for name in ("fit-1", "fit-2", "")]
    assert [weights["weight"].item() for weights in saved] == [1, 2, 3]


def test_a_loop_that_could_keep_no_checkpoint_or_no_best_is_refused():
    with training.start() as run:
        model = run.wrap(torch.nn.Linear(1, 1))
        run.resume(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
        with pytest.raises(ConfigurationError, match="no checkpoint with a score"):
            run.restore_best()
        run.backward(model(torch.ones(1)).sum())
        with pytest.raises(ConfigurationError, match=r"Call run\.step before validating"):
            run.checkpoint(best="error")
        optimizer.step()
        with pytest.raises(ConfigurationError, match=r"never run\.step"):
            run.checkpoint(every=10)


def test_a_checkpoint_holds_the_state_of_its_step_though_training_goes_on():
    def save_early(run, model):
        if run.global_step == 2:
            run.checkpoint()

    train(50, save_early)

    assert train(0) == (2, 2.0)


def test_an_old_try_saves_nothing_once_a_new_one_owns_the_run(tmp_path, folder, monkeypatch):
    settings = RunSettings(str(tmp_path), str(tmp_path), str(folder), attempt=1, use_gpus=False)
    monkeypatch.setenv("AIRFLOW_TORCH_SETTINGS", settings.to_json())
    monkeypatch.setattr(fits, "_numbers", itertools.repeat(1))  # both calls stand for one training
    (tmp_path / "owner.json").write_text(json.dumps({"attempt": 1}))
    train(2)
    (tmp_path / "owner.json").write_text(json.dumps({"attempt": 2}))

    with pytest.raises(SignalError, match="newer try"):
        train(9)

    assert saved_steps(folder) == [1, 2]


def test_a_forked_worker_still_ends_on_sigterm():
    with training.start() as run:
        run.resume()
        worker = multiprocessing.get_context("fork").Process(
            target=signal.raise_signal, args=[signal.SIGTERM]
        )
        worker.start()
        worker.join()

    assert worker.exitcode == -signal.SIGTERM


def test_a_long_epoch_saves_unasked_with_a_batch_to_go(tmp_path, folder, monkeypatch):
    monkeypatch.setattr("airflow_torch.training.checkpoint.schedule._EPOCH_END_SECONDS", 0)
    with training.start() as run:
        rows = run.loader(dataset=regression_dataset(tmp_path), batch_size=50)
        run.resume(rows=rows)
        for _ in rows:
            run.step()

    assert saved_steps(folder) == [3]


def test_an_interval_in_time_counts_from_the_last_save(folder, monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])

    def every_hour(run, model):
        now[0] += 60
        run.checkpoint(every=timedelta(hours=1), keep=9)

    train(290, every_hour)

    steps = [0, *saved_steps(folder)]
    assert len(steps) >= 4
    # The ranks agree on the time only every few steps.
    assert all(60 <= after - before <= 95 for before, after in itertools.pairwise(steps))


def test_wrong_calls_are_refused():
    with training.start() as run:
        with pytest.raises(ConfigurationError, match=r"Call run\.resume"):
            run.checkpoint()
        with pytest.raises(ConfigurationError, match="cannot restore best, a float"):
            run.resume(best=0.5)
        with pytest.raises(ConfigurationError, match=r"loss is a tensor of shape \(2,\)"):
            run.log(loss=torch.ones(2))
        run.resume(notes={})
        for every in ("30m", timedelta(0)):
            with pytest.raises(ConfigurationError, match=r"timedelta\(minutes=30\)"):
                run.checkpoint(every=every)


def test_fifty_epochs_with_breaks_leave_threads_files_and_memory_flat(tmp_path):
    usage = []
    with training.start() as run:
        rows = run.loader(dataset=regression_dataset(tmp_path, 200_000), batch_size=64)
        model = run.wrap(torch.nn.Linear(3, 1).double())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        run.resume(model=model, optimizer=optimizer, rows=rows)
        for epoch in range(50):
            for batch in rows:
                run.backward(model(batch["x"]).mean())
                run.step(optimizer)
                run.checkpoint(every=10)
                if run.global_step % 3 == 0:
                    break
            if epoch in (9, 49):
                run._checkpoints.manager.wait()
                gc.collect()
                pa.default_memory_pool().release_unused()
                usage.append(
                    (threading.active_count(), psutil.Process().num_fds(), psutil.Process().memory_info().rss)
                )

    (threads, files, memory), (threads_after, files_after, memory_after) = usage
    assert threads_after <= threads
    assert files_after <= files + 2
    assert memory_after - memory < 40 << 20
