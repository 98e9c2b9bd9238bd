"""A week of dags/retrain.py, started from the form. It ends with a clear, so it is the last file to run."""

import pytest
from playwright.sync_api import expect

from tests.examples import retrain_week
from tests.ui.airflow_ui import last_step

pytestmark = pytest.mark.slow


def test_a_week_of_the_retrain_example(ui, page, week):
    retrain_week.check_week(ui, week)

    train = week[8]["train"]
    tab, result = ui.open_tab(page, "retrain", train.run_id, "train"), train.result()
    expect(tab.get_by_text(result["model_uri"])).to_be_visible()
    expect(tab.get_by_text("2 of 2")).to_be_visible()
    assert last_step(tab.get_by_role("img", name="The curve of loss")) == result["steps"]

    retrain_week.check_clear_of_an_old_day(ui, week)
