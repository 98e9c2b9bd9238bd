import pyarrow as pa
import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch import open_dataset
from airflow_torch.errors import DataError
from airflow_torch.features import Categorical, Label, Numeric, Tokens
from airflow_torch.prepare.encoding import counts
from tests.support.airflow_cli import new_home, run_dag
from tests.support.prepare import run_prepare, stored

DAG_FILE = """
import os
from airflow.sdk import DAG, Asset
from airflow_torch import PrepareOperator, features

SHARDS, NONE = Asset("shards"), Asset("nothing")
with DAG("daily", default_args={"features": {"f": features.Categorical("c")}, "fitted_from": SHARDS}):
    first = PrepareOperator(task_id="first", dataset=os.environ["FIRST"], outlets=[SHARDS], fitted_from=NONE)
    first >> PrepareOperator(task_id="asset", dataset=os.environ["SECOND"])
    template = "{{ ti.xcom_pull('first')['uri'] }}"
    first >> PrepareOperator(task_id="template", dataset=os.environ["SECOND"], fitted_from=template)
"""


@pytest.fixture
def prepare(workspace, source):
    def run(feature, values, fitted_from=None):
        table = pa.table(values if isinstance(values, dict) else {"c": values})
        return run_prepare(workspace, source(train=table), features={"f": feature}, fitted_from=fitted_from)

    return run


def state(result):
    return open_dataset(result).manifest.features["f"]


@pytest.mark.parametrize(
    ("feature", "ids"),
    [(Categorical("c"), [[5], [2], [3]]), (Tokens("c"), [[5], [2], [3]]), (Label("c"), [3, 0, 1])],
)
def test_ids_stay_and_new_values_are_appended(prepare, feature, ids):
    assert stored(prepare(feature, list("abc"), prepare(feature, list("bcd"))))["f"] == ids


def test_scales_stay_with_their_columns_and_a_new_column_is_fitted(prepare):
    first = prepare(Numeric(["v", "a"]), {"v": [[0, 0], [2, 4]], "a": [10, 30]})
    rows = {"a": [40, None], "b": [1, 5], "v": pa.array([None, None], pa.list_(pa.int8()))}
    second = prepare(Numeric(["a", "b", "v"]), rows, first["uri"])
    assert (state(second)["mean"], state(second)["std"]) == ([20, 3, 1, 2], [10, 2, 1, 2])
    assert stored(second)["f"] == [[2, -1, 0, 0], [0, 1, 0, 0]]


@pytest.mark.parametrize(
    ("limits", "vocabulary"),
    [({"max_size": 3}, "xyb"), ({"max_size": 1}, "xy"), ({"min_count": 2}, "xybc"), ({}, "xyabc")],
)
def test_limits_choose_among_new_values_and_drop_no_old_one(prepare, limits, vocabulary):
    first = prepare(Categorical("c"), list("xy"))
    second = prepare(Categorical("c", **limits), list("abbbccxxxx"), first)
    assert state(second)["vocabularies"] == [list(vocabulary)]


def test_a_vocabulary_cannot_grow_past_its_limit(prepare, monkeypatch):
    monkeypatch.setattr(counts, "MAX_VOCABULARY", 3)
    with pytest.raises(DataError, match="with those of fitted_from it has over 3 values"):
        prepare(Tokens("c"), ["c d"], prepare(Tokens("c"), ["a b"]))


def test_given_classes_may_only_be_appended_to(prepare):
    first = prepare(Label("c"), list("bc"))
    assert state(prepare(Label("c", classes=list("bcza")), list("ab"), first))["classes"] == list("bcza")
    with pytest.raises(AirflowFailException, match=r"must begin with those of fitted_from, \['b', 'c'\]"):
        prepare(Label("c", classes=list("abc")), list("ab"), first)


def test_given_token_ids_never_need_a_smaller_embedding(prepare):
    first = prepare(Tokens("c"), [[9]])
    assert [state(prepare(Tokens("c"), [[n]], first))["vocab_size"] for n in (3, 11)] == [10, 12]


def test_a_value_keeps_its_id_when_its_columns_type_changes(prepare):
    numbers = prepare(Categorical("c"), [7, 9])
    texts = prepare(Categorical("c"), ["9", "007", "8", "A1", "NA"], numbers)
    assert stored(texts)["f"] == [[3], [2], [4], [5], [0]]
    assert stored(prepare(Categorical("c"), [7, 8, 1], texts))["f"] == [[2], [4], [6]]


def test_a_feature_of_another_kind_or_column_is_fitted_afresh(prepare):
    first = prepare(Categorical("c"), list("xy"))
    assert state(prepare(Label("c"), list("ab"), first))["classes"] == list("ab")
    assert state(prepare(Categorical("d"), {"d": list("ab")}, first))["vocabularies"] == [list("ab")]


def test_reuse_follows_what_is_kept_and_not_where_it_lies(workspace, source, prepare):
    dataset, features = source(train=pa.table({"c": list("ab")})), {"f": Categorical("c")}
    earlier = [None, "None", "", *(prepare(Categorical("c"), list(values)) for values in ("b", "bb", "c"))]
    results = [run_prepare(workspace, dataset, features=features, fitted_from=one) for one in earlier]
    assert [result["reused"] for result in results] == [False, True, True, False, True, False]


def test_what_holds_no_fitted_features_is_refused(prepare, source, tmp_path):
    (own := tmp_path / "model.pt").touch()
    unprepared, no_model = source(train=pa.table({"c": [1]})), {"uri": str(tmp_path), "model_uri": None}
    for given in (own, tmp_path / "missing", unprepared, no_model, 7):
        with pytest.raises(AirflowFailException, match="fitted_from finds no fitted features"):
            prepare(Categorical("c"), [1], given)


def test_an_asset_gives_its_last_result_or_none_yet(tmp_path, tmp_path_factory, source):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "daily.py").write_text(DAG_FILE)
    env = {
        "FIRST": source(train=pa.table({"c": list("bcd")})),
        "SECOND": source(train=pa.table({"c": ["a"]})),
    }
    run = run_dag(new_home(tmp_path_factory, tmp_path / "dags", env=env), "daily")

    assert run.succeeded, run.log
    assert "nothing has no model yet" in run.log
    assert [state(run.results[task])["vocabularies"] for task in ("asset", "template")] == [
        [list("bcda")]
    ] * 2
