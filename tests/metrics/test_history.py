import json
import math

import torch

from airflow_torch.metrics.history import HistorySink
from airflow_torch.rank.status import rank_status
from airflow_torch.storage.location import Location
from airflow_torch.training.metrics import MetricsLogger


def history(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row["metrics"] for row in rows}


def test_every_value_is_stored_exactly_and_each_step_once(tmp_path):
    odd, metrics = 'a "b",\\ "step": 名\n', MetricsLogger(Location.parse(tmp_path), 1)
    metrics.record(1, {"loss": 0.1 + 0.2, odd: 1e-300})
    metrics.flush()
    metrics.record(1, {"tokens": 2**52 + 1, "huge": 10**30})
    metrics.record(2, {})
    metrics.record(3, {"loss": math.nan})
    metrics.record(3, {"tensor": torch.tensor([0.5]), "flag": True, "worst": -math.inf})
    metrics.close()

    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2
    assert history(tmp_path) == {
        1: {"loss": 0.1 + 0.2, odd: 1e-300, "tokens": 2**52 + 1, "huge": 1e30},
        3: {"loss": None, "tensor": 0.5, "flag": 1, "worst": None},
    }


def test_what_is_stored_before_a_resume_does_not_hide_the_earlier_history(tmp_path):
    first, stillborn, second = (MetricsLogger(Location.parse(tmp_path), attempt) for attempt in (1, 2, 3))
    for step in range(4):
        first.record(step, {"loss": step})
    first.close()
    stillborn.record(0, {"loss": 98})
    stillborn.close()

    second.record(0, {"loss": 99})
    second.flush()
    second.resume(2, {"loss": 2, "auc": None})
    second.record(3, {"loss": 30})
    second.close()

    assert second.latest() == {"loss": 30, "auc": None}
    assert [row["loss"] for row in history(tmp_path).values()] == [0, 1, 2, 30]


def test_a_store_that_fails_only_warns(tmp_path, capsys):
    (tmp_path / "file").touch()
    metrics = MetricsLogger(Location.parse(tmp_path / "file"), 1)
    metrics.record(1, {"loss": 1.0})
    metrics.close()

    assert "WARNING: Cannot store metrics" in capsys.readouterr().out
    metrics.record(2, {"loss": 1.0})
    assert "the run has ended" in capsys.readouterr().out
    assert metrics.latest() == {"loss": 1.0}


def test_a_sink_that_fails_does_not_keep_the_others_from_their_records(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(HistorySink, "write", lambda *_: 1 / 0)
    metrics = MetricsLogger(Location.parse(tmp_path), 1)
    metrics.record(1, {"loss": 0.5})
    metrics.close()

    assert "Cannot record metrics" in capsys.readouterr().out
    assert [(curve["name"], curve["last"]) for curve in rank_status.updates.pop()["curves"]] == [
        ("loss", 0.5)
    ]
