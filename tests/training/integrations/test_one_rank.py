"""The scenarios of lightning_on_one_rank.py and trainer_on_one_rank.py."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_torch.features import Categorical, Numeric
from airflow_torch.training import Loader
from tests.support.prepare import run_prepare
from tests.support.training import regression_dataset

FRAMEWORKS = ["lightning", "trainer"]

pytestmark = pytest.mark.slow
under_both = pytest.mark.parametrize("framework", FRAMEWORKS)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return regression_dataset(tmp_path_factory.mktemp("data"), 80)


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    folder, features = tmp_path_factory.mktemp("days"), {"x": Categorical("city"), "y": Numeric("y")}

    def prepared(cities, **arguments):
        file = folder / f"{cities}.parquet"
        pq.write_table(pa.table({"city": list(cities) * 2, "y": [1.0, 2.0] * len(cities)}), file)
        return run_prepare(folder / "workspace", file, features=features, **arguments)

    first = prepared("bcd")
    return [day["uri"] for day in (first, prepared("abcd", fitted_from=first), prepared("abc"))]


@pytest.fixture(scope="module")
def seen(tmp_path_factory, dataset, days):
    found = {}
    for framework in FRAMEWORKS:
        folder = tmp_path_factory.mktemp(framework)
        script = Path(__file__).with_name(f"{framework}_on_one_rank.py")
        subprocess.run([sys.executable, script, folder, dataset, *days], check=True, cwd=folder, timeout=600)
        found |= json.loads((folder / "seen.json").read_text())
    return found


@pytest.fixture(scope="module")
def alone(dataset):
    loader = Loader(dataset, batch_size=8)
    return [batch["id"].tolist() for _ in range(3) for batch in loader]


@pytest.mark.parametrize(
    "scenario", ["estimating", "peeked", "peeked in workers", "reloaded", "reloaded in workers"]
)
def test_both_tries_have_the_batches_of_the_loader_alone(seen, alone, scenario):
    assert (seen[scenario]["first"], seen[scenario]["second"]) == (alone[:17], alone[15:])


@pytest.mark.parametrize("scenario", ["shuffled", "shuffled in workers", "own sampler"])
def test_an_ordinary_shuffle_resumes_in_its_own_order(seen, scenario):
    first, second = seen[scenario]["first"], seen[scenario]["second"]
    assert first[15:] == second[:2]
    rows = [row for batch in first[:15] + second for row in batch]
    epochs = [tuple(rows[start : start + 80]) for start in (0, 80, 160)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(80))] * 3
    assert len(set(epochs)) == 3


def test_only_a_stream_of_unknown_order_gets_a_warning(seen):
    warning = "WARNING: The resume leaves out the first 5 batches"
    assert [
        scenario for scenario in ("stream", "own sampler", "peeked") if warning in seen[scenario]["log"]
    ] == ["stream"]


def test_a_loop_that_was_cut_short_takes_nothing_from_the_next(seen, alone):
    assert seen["limited"]["rows"] == alone[:7] + alone[10:17] + alone[20:27]
    assert seen["limited"]["validated"] == [16, 80, 80, 80]


def test_each_model_starts_from_the_given_weights_once(seen):
    after_tuning, next_fold, trained_again = seen["started"]
    assert after_tuning == next_fold == 5 != trained_again


def test_a_retry_keeps_the_patience_of_early_stopping(seen):
    assert seen["patient"] == [20, 20]


def test_a_retry_keeps_the_best_of_a_model_checkpoint_or_warns(seen):
    assert seen["best left"] == seen["best moved"] == ["epoch=0.ckpt", True, False]
    assert seen["best lost"] == ["epoch=2.ckpt", True, True]


@pytest.mark.parametrize(
    ("scenario", "step", "validations"),
    [("plateau", 11, 3), ("plateau late", 15, 3), ("plateau at a validation", 15, 6)],
)
def test_a_resume_loses_no_validation_no_step_of_a_scheduler_and_no_sum(seen, scenario, step, validations):
    assert seen[scenario]["resumed"] == [step, validations]
    assert seen[scenario]["rate"] == 0.0125
    assert seen[scenario]["sums"] == [[sum(range(80)), 39.5]] * 4


@pytest.mark.parametrize(("framework", "later"), [("lightning", "test_loss"), ("trainer", "train_runtime")])
def test_the_metrics_are_those_of_the_best_weights_once_they_are_the_model(seen, framework, later):
    found = seen[f"went_back {framework}"]
    assert (found["weight"], found["eval_loss"]) == (10, 0)
    assert later in found


@under_both
def test_the_first_save_refuses_what_a_resume_could_not_load(seen, framework):
    error, receipts = seen[f"refused {framework}"]
    assert re.match("ConfigurationError: This checkpoint is refused.*optimizer.*Odd", error)
    assert receipts == 0


@under_both
def test_a_full_disk_is_named(seen, framework):
    pattern = f"AirflowTorchError: There is no room .*/full {framework}/checkpoints/fit-1: the disk at /"
    assert re.match(pattern, seen[f"full {framework}"])


@under_both
def test_a_warm_start_grows_with_the_vocabulary(seen, framework):
    found = seen[f"warm {framework}"]
    assert found["new"] == found["old"] + found["initial"][-1:]
    assert found["retry"] == [True, True]


def test_a_warm_start_refuses_ids_that_were_fitted_anew(seen):
    for error in (
        seen["warm lightning"]["refitted"],
        seen["warm trainer"]["refitted"],
        seen["refitted in a hook"],
    ):
        assert re.match("ConfigurationError: .*Feature 'x'.*fitted_from", error)
