"""Numbers and dates as the views print them. These need no running Airflow."""

from contextlib import closing

import pytest

from airflow_torch.reports.dataset import picture
from tests.support.browser import drawn
from tests.ui.airflow_ui import hover
from tests.ui.stored import training

pytestmark = pytest.mark.slow


def training_tab(browser, losses):
    report = training("one", {"loss": losses}, {})
    return closing(drawn(browser, "training.js", "TrainingView", report, "success", []))


@pytest.mark.parametrize(
    ("losses", "tip"),
    [([12.19452], "12.1945"), ([1.234502, 2.0] * 400, "1.61725 (1.2345 to 2)")],  # not 12.194 or 1.234
)
def test_a_point_of_a_curve_is_rounded_only_once(browser, losses, tip):
    with training_tab(browser, losses) as page:
        assert hover(page.locator(".plot"), 0.5).locator("> div").last.text_content() == tip


def test_the_ends_of_a_spread_are_rounded_only_once(browser):
    ask = "async (found) => (await import('./spread.js')).spread(found, 'x').ariaLabel"
    with training_tab(browser, [1]) as page:
        assert page.evaluate(ask, picture((1.23450002, 5, [1, 2]))) == "The spread of x, from 1.235 to 5"


def test_a_shift_that_rounds_to_zero_has_no_sign(browser):
    ask = "async (shifts) => shifts.map((await import('./format.js')).signed)"
    with training_tab(browser, [1]) as page:
        assert page.evaluate(ask, [-1e-17, 0.004, 0.12496, -2]) == ["0.00", "0.00", "+0.12", "-2.00"]


@pytest.mark.parametrize(
    ("times", "labels"),
    [
        (["01T17:40:13", "02T17:40:13"], ["1 Mar 2020", "2 Mar 2020"]),
        (["01T17:40:13", "01T17:40:14"], ["1 Mar 2020, 17:40:13", "1 Mar 2020, 17:40:14"]),
        (["01T17:40:13.100", "01T17:40:13.900"], ["1 Mar 2020, 17:40:13.100", "1 Mar 2020, 17:40:13.900"]),
    ],
)
def test_dates_are_as_short_as_tells_them_apart(browser, times, labels):
    ask = """async (texts) => {
      const times = texts.map((text) => Date.parse(`2020-03-${text}`));
      return times.map((await import("./dates.js")).formatFor(times));
    }"""
    with training_tab(browser, [1]) as page:
        assert page.evaluate(ask, times) == labels
