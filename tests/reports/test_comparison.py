import json
import subprocess
import sys

import pytest

from airflow_torch.reports.comparison import contest_row, training_row
from airflow_torch.reports.contest import ContestReport
from airflow_torch.reports.training import TrainingReport
from tests.support.airflow_cli import CHECKOUT
from tests.ui.stored import contest, training


def test_a_report_without_a_summary_gives_what_its_curves_tell():
    report = json.loads((CHECKOUT / "tests/formats/v1/reports/training.json").read_text())

    row = training_row(report)

    assert [(one["last"], one["low"], one["high"]) for one in row["metrics"]] == [(0.005, 0.005, 9)]
    assert (row["settings"], row["state"], row["has_curves"]) == (None, "failed", True)


def test_the_extremes_of_merged_points_are_those_of_the_summary():
    report = training("a", {"loss": [5] * 900 + [90, -3, None] + [5] * 900, "nan": [None]}, {})

    assert training_row(report | {"summary": None})["metrics"] == training_row(report)["metrics"]


def test_a_row_has_no_curves():
    report = training("a", {"loss": [1 / step for step in range(1, 2000)]}, {"lr": "0.1"})

    assert len(json.dumps(training_row(report))) < 600 < len(json.dumps(report)) / 10


def test_a_training_that_has_not_begun_has_a_row_and_a_contest_has_none():
    assert training_row(TrainingReport(1).document(64_000))["metrics"] == []
    assert contest_row(ContestReport(1).document(64_000)) is None


def test_a_win_whose_task_failed_is_not_published():
    won = contest("a", "auc", "max", 0.7)

    assert [contest_row(won | {"state": s})["is_published"] for s in ("success", "failed")] == [True, False]


@pytest.mark.parametrize("value", [None, "a reference", [], {"version": 1, "kind": "training"}])
def test_anything_else_under_our_key_is_left_out(value):
    assert (training_row(value), contest_row(value)) == (None, None)


def test_a_later_format_is_left_out():
    assert training_row(training("a", {}, {}) | {"version": 2}) is None


def test_loading_the_plugin_spares_a_task_the_api_server():
    check = "import sys, airflow_torch.ui.plugin; sys.exit('airflow_torch.ui.internals' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
