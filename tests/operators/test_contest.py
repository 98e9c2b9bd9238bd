"""PublishOperator's verdicts, on real models and datasets."""

import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from airflow.sdk import DAG, Asset
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from PIL import Image
from torch import nn

from airflow_torch import PublishOperator, features
from airflow_torch.errors import ConfigurationError
from airflow_torch.hooks.state_store import KEY
from airflow_torch.inference.model_record import RECORD_NAME
from tests.support.assets import FakeAsset, day
from tests.support.datasets import write_dataset
from tests.support.predict import saved
from tests.support.prepare import run_prepare

MODEL = Asset("model")
FEATURES = {"x": features.Numeric(["x"]), "y": features.Column("y", dtype="float32")}
VALID = np.arange(10.0)


def rows_of(x):
    return pa.table({"x": x, "y": x, "kind": ["ab"[int(one) % 2] for one in x]})


def build(fitted):
    return nn.Sequential(nn.Linear(fitted["x"].width, 1), nn.Dropout(0.5))


def squared_error(model, batch):
    return (model(batch["x"]).squeeze(1) - batch["y"]).square().mean()


def doubled(rows):
    return {"x": rows["x"].to_numpy() * 2, "y": rows["y"]}


def shifted(rows, by):
    return {"x": rows["x"].to_numpy() + by, "y": rows["y"]}


def first_half(rows):
    return {name: rows[name].filter(pa.array(rows["x"].to_numpy() % 10 < 5)) for name in ("x", "y")}


class Arena(FakeAsset):
    def __init__(self, monkeypatch, folder):
        super().__init__(monkeypatch)
        self.folder = folder
        self.rows = self.dataset(valid=rows_of(VALID))

    def dataset(self, **splits):
        return write_dataset(self.folder, splits, kind="parquet").uri

    def train(self, error, x=VALID, **arguments):
        """A model that is off by `error` on each row, but only with the scales that it was fitted with."""
        source = self.dataset(train=rows_of(x), valid=rows_of(VALID))
        self.prepared = run_prepare(self.folder, source, **{"features": FEATURES, **arguments})
        model = nn.Sequential(nn.Linear(1, 1))
        model.load_state_dict(
            {"0.weight": torch.tensor([[x.std()]]), "0.bias": torch.tensor([x.mean() + error])}
        )
        run = self.folder / uuid.uuid4().hex
        return {"uri": str(run), "model_uri": saved(model, self.prepared, run), "metrics": {"loss": error}}

    def publish(self, model, date=1, run_type="scheduled", started=None, **arguments):
        rule = {"dataset": self.rows, "score": squared_error, "build": build, "mode": "min", **arguments}
        task = PublishOperator(task_id="publish", workspace=self.folder, model=model, outlets=[MODEL], **rule)
        try:
            return self.run(task, date, run_type, started)["contest"]
        except AirflowSkipException:
            return self.xcoms["contest"]


@pytest.fixture
def arena(monkeypatch, tmp_path):
    return Arena(monkeypatch, tmp_path)


def figures(contest):
    return pytest.approx((contest["score"], contest["current_score"]), abs=1e-3)


def test_each_model_is_scored_with_its_own_features_whatever_it_once_logged(arena, caplog):
    caplog.set_level("INFO")
    lucky = arena.train(3) | {"metrics": {"loss": 0}}
    assert arena.publish(lucky, metric="loss")["published"]

    better = arena.train(2, np.arange(100.0, 150))
    contest = arena.publish(better, 2, metric="loss", dataset=arena.prepared)

    assert figures(contest) == (4, 9)
    assert (contest["rows"], contest["current_model_uri"]) == (10, lucky["model_uri"])
    assert "loss on 10 rows: the new model has 4, and the current one 9." in caplog.text
    assert arena.events[0].extra == {**better, "contest": contest, "as_of": day(2).isoformat()}


def test_a_loser_is_skipped_and_its_contest_is_kept(arena):
    arena.publish(arena.train(2))

    contest = arena.publish(loser := arena.train(3), 2)

    assert (contest["published"], contest["reason"]) == (False, "squared_error 9 does not beat 4.")
    report = arena.store[KEY]
    assert (report["contest"], report["failures"], len(arena.events)) == (contest, [], 1)
    assert not (arena.folder / loser["uri"] / "published.json").exists()


def test_batches_are_weighted_by_their_rows(arena):
    def mean(model, batch, times):
        return batch["y"].mean().item() * times

    contest = arena.publish(arena.train(0), score=mean, score_kwargs={"times": 2}, batch_size="7")

    assert contest["score"] == pytest.approx(9)


@pytest.mark.parametrize(
    ("mode", "floor", "is_published"), [("min", 3, False), ("min", 5, True), ("max", "5", False)]
)
def test_even_the_first_model_must_reach_the_floor(arena, mode, floor, is_published):
    assert arena.publish(arena.train(2), mode=mode, floor=floor)["published"] == is_published


def test_force_publishes_regardless_and_takes_the_trigger_forms_text(arena):
    arena.publish(arena.train(1))
    worse = arena.train(3)

    assert not arena.publish(worse, 2, floor=2, force="False")["published"]
    contest = arena.publish(worse, 2, floor=2, force="True")

    assert figures(contest) == (9, 1)
    assert arena.events[0].extra["model_uri"] == worse["model_uri"]


def test_a_model_that_diverged_never_wins(arena):
    diverged = arena.train(1e30)
    assert arena.publish(diverged)["reason"] == "squared_error is not finite."
    arena.publish(diverged, force=True)

    assert arena.publish(arena.train(9), 2)["published"]


def test_a_run_of_the_past_replaces_a_later_model_only_by_force(arena):
    arena.publish(arena.train(3), 9)
    better = arena.train(2)

    for run_type in ("backfill", "manual"):
        assert "has a model of a later date" in arena.publish(better, 5, run_type)["reason"]
    arena.publish(better, 5, "backfill", force=True)

    assert arena.publish(arena.train(1), 10)["current_model_uri"] == better["model_uri"]


def test_runs_that_overlap_compete_in_either_order(arena):
    arena.publish(arena.train(3), 2, "manual")

    assert arena.publish(arena.train(2), 1, "manual", started=day(1))["published"]


def test_each_model_takes_its_own_transform(arena):
    arena.publish(arena.train(4))
    current = arena.train(3, transform=doubled)
    assert figures(arena.publish(current, 2)) == (9, 16)  # by the one that it stores
    new = arena.train(2, transform=shifted, transform_kwargs={"by": 50})

    Path(current["model_uri"]).with_name(RECORD_NAME).unlink()  # as a model that stores no code
    with pytest.raises(AirflowFailException, match=r"current model cannot be scored.*force=True.*doubled"):
        arena.publish(new, 3, transform=shifted, transform_kwargs={"by": 50})
    with pytest.raises(AirflowFailException, match="other transform_kwargs"):
        arena.publish(new, 3, transform=[shifted, doubled], transform_kwargs={"by": 5})
    assert figures(arena.publish(new, 3, transform=[shifted, doubled], transform_kwargs={"by": 50})) == (4, 9)


def test_transforms_that_keep_other_rows_make_no_contest(arena):
    arena.publish(arena.train(1))
    new = arena.train(2, transform=first_half)

    with pytest.raises(AirflowFailException, match="gives 10 rows, and the new one's 5"):
        arena.publish(new, 2, transform=first_half)
    assert arena.publish(new, 2, transform=first_half, force=True)["published"]


def test_rows_of_a_class_that_one_model_lacks_count_for_neither(arena):
    def with_classes(classes):
        return {**FEATURES, "kind": features.Label("kind", classes=list(classes))}

    def mean_id(model, batch):
        return batch["kind"].double().mean()

    arena.publish(arena.train(0, features=with_classes("ab")), score=mean_id)
    rows = arena.dataset(valid=pa.table({"x": VALID, "y": VALID, "kind": list("abbbcccccc")}))

    contest = arena.publish(arena.train(0, features=with_classes("bac")), 2, score=mean_id, dataset=rows)

    assert (figures(contest), contest["rows"]) == ((0.25, 0.75), 4)


def test_pictures_are_fetched_and_a_broken_one_counts_for_neither(arena):
    files = [arena.folder / f"{number}.png" for number in range(3)]
    for file, shade in zip(files, (10, 20, 30), strict=True):
        Image.new("RGB", (8, 8), (shade,) * 3).save(file)
    files[1].write_bytes(b"no picture")
    rows = arena.dataset(**dict.fromkeys(("train", "valid"), pa.table({"photo": list(map(str, files))})))
    fetched = {"prefetch_files": "photo"}
    chosen = {"photo": features.Image("photo", size=8)}
    prepared = run_prepare(arena.folder, rows, features=chosen, max_bad_rows=2, **fetched)
    model = {
        "uri": str(arena.folder),
        "model_uri": saved(nn.Linear(1, 1), prepared, arena.folder),
        "metrics": {},
    }

    contest = arena.publish(
        model,
        dataset=prepared,
        build=lambda _: nn.Linear(1, 1),
        score=lambda _, batch: batch["photo"].double().mean(),
        **fetched,
    )

    assert (contest["score"], contest["rows"]) == (20, 2)


def test_code_is_importable(arena):
    (code := arena.folder / "contest_code").mkdir()
    (code / "contest_net.py").write_text("from torch import nn\nNET = nn.Sequential(nn.Linear(1, 1))")

    def from_code(fitted):
        from contest_net import NET

        return NET

    assert arena.publish(arena.train(2), build=from_code, code=code)["score"] == pytest.approx(4)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"split": "test"}, "no split 'test'"),
        ({"build": None}, "build is needed"),
        ({"score": lambda model, batch: batch["y"]}, r"one number.*shape \(10,\)"),
        ({"score": lambda model: 0}, "score must take the model, a batch"),
        ({"score": lambda model, batch: batch["z"]}, "'z', which is no entry"),
        ({"gpu": True}, "GPU"),
        ({"floor": "high"}, "floor must be"),
        ({"force": "maybe"}, "force must be"),
    ],
)
def test_a_wrong_argument_is_named_and_not_blamed_on_the_current_model(arena, arguments, error):
    arena.publish(model := arena.train(1))

    with pytest.raises(AirflowFailException, match=error) as raised:
        arena.publish(model, 2, **arguments)
    assert "current model" not in str(raised.value)


def test_half_a_contest_is_refused_when_the_dag_is_parsed():
    rule = {"task_id": "publish", "model": {}, "mode": "min", "outlets": [MODEL]}
    for half in ({}, {"score": squared_error}, {"metric": "loss", "dataset": "/rows"}):
        with pytest.raises(ConfigurationError, match="dataset"):
            PublishOperator(**rule, **half)

    with DAG("released", default_args={"dataset": "/rows/for/training"}):
        assert PublishOperator(**rule, metric="loss").score is None
