"""Every strategy on three real ranks. An epoch has 7 steps, and its batches do not divide evenly."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from airflow_torch import ParameterSharing
from airflow_torch.errors import SignalError
from airflow_torch.training.checkpoint.references import with_tensors
from tests.support.training import SCRIPTS, Task, regression_dataset

STRATEGIES = ["ddp", "averaging", "sharing", "powersgd", "fsdp"]
BREAKS = [1, 7, 9]
UNTRAINED = ("frozen", "constant", "running", "tracked", "tied.1.weight")
PLAIN = {"optimizer": "SGD", "noisy": False}
EVERY_STEP = {"averaging_frequency": 1}
WITH_STATE = {"averaging_frequency": 3, "average_optimizer_state": True}
STEERED = {"target_density": 0.05, "shake_frequency": 4, "reduce": "sum"}
RESUMED = {name: name for name in STRATEGIES} | {"with-state": WITH_STATE, "steered": STEERED}
RESIZED = {name: {"strategy": name, "noisy": name != "fsdp"} for name in STRATEGIES[1:]}

ON_THREE = [
    *((name, {"strategy": strategy, "momenta": name != "fsdp"}) for name, strategy in RESUMED.items()),
    *(
        (f"{name}-broken", {"strategy": strategy, "break_at": step})
        for name, strategy in RESUMED.items()
        for step in (*BREAKS, None)
    ),
    *((f"{name}-resized", {**settings, "break_at": 9}) for name, settings in RESIZED.items()),
    ("fsdp-quiet", RESIZED["fsdp"]),
    ("sgd-ddp", PLAIN),
    *(
        (f"unfrozen-{name}", {**PLAIN, "strategy": strategy, "unfreeze_at": 3, "epochs": 1})
        for name, strategy in (("ddp", "ddp"), ("powersgd", "powersgd"), ("averaging", EVERY_STEP))
    ),
    ("unfrozen-oddly", {"sparse": True}),
    ("sgd-averaging", {**PLAIN, "strategy": EVERY_STEP}),
    *(
        (f"accumulated-{name}", {**PLAIN, "strategy": name, "accumulate": 2, "clip": 0.5, "epochs": 1})
        for name in ("ddp", "fsdp")
    ),
    ("validated", {"strategy": "averaging", "validate_at": 2, "evaluate_at": 4, "epochs": 1}),
    ("last", {"best": False}),
    ("best", {"best": True}),
    ("watched-mean", {"strategy": "sharing", "watch_updates": True, "epochs": 1}),
    ("watched-sum", {"strategy": {"reduce": "sum"}, "watch_updates": True, "epochs": 1}),
    ("slow", {"strategy": "sharing", "slow_rank": 1, "timeline": True, "epochs": 2}),
    ("nan", {"strategy": "sharing", "nan_at": 1}),
    ("early", {"strategy": "fsdp", "early": True}),
    ("switched", {"strategy": "sharing", "break_at": 1}),
    ("switched", {"strategy": "averaging"}),
]


@dataclass
class Trainings:
    root: Path
    ranks: int
    log: str

    def seen(self, name):
        return [torch.load(self.root / name / f"seen-{rank}.pt") for rank in range(self.ranks)]

    def model(self, name):
        assert "error" not in self.seen(name)[0], self.seen(name)[0]["error"]
        return load_file(self.root / name / "model.safetensors")

    def saved(self, name, index=-1):
        """Each rank's own part of a checkpoint."""
        folder, tensors = self.checkpoint(name, index), {}
        for file in folder.glob("*.safetensors"):
            tensors |= load_file(file)
        return [
            with_tensors(torch.load(file, weights_only=False), tensors)
            for file in sorted(folder.glob("rank-*.pt"))
        ]

    def checkpoint(self, name, index=-1):
        return sorted((self.root / name / "checkpoints").glob("try-*"))[index]


def run_all(folder, dataset, ranks, trainings):
    (folder / "trainings.json").write_text(json.dumps(trainings))
    task = Task(folder, script=str(SCRIPTS / "strategies.py"), dataset=dataset, nproc_per_node=ranks)
    task.run(args=[folder / "runs", folder / "trainings.json"], hang_timeout=120)
    return Trainings(folder / "runs", ranks, task.log)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return regression_dataset(tmp_path_factory.mktemp("data"), rows=211)


@pytest.fixture(scope="module")
def three(tmp_path_factory, dataset):
    return run_all(tmp_path_factory.mktemp("three"), dataset, 3, ON_THREE)


@pytest.fixture(scope="module")
def two(tmp_path_factory, dataset, three):
    folder = tmp_path_factory.mktemp("two")
    for name in RESIZED:
        shutil.copytree(three.root / f"{name}-resized/checkpoints", folder / f"runs/{name}/checkpoints")
    return run_all(folder, dataset, 2, [(name, {**s, "save_again": True}) for name, s in RESIZED.items()])


def assert_close(found, expected, tolerance=0):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def are_identical(tensors):
    first, *others = tensors
    return all(torch.equal(first, other) for other in others)


def test_averaging_every_step_with_sgd_is_ddp(three):
    assert_close(three.model("sgd-averaging"), three.model("sgd-ddp"), 1e-12)


def test_a_layer_that_is_unfrozen_after_wrap_is_exchanged(three):
    trained = three.model("unfrozen-ddp")
    assert not torch.equal(trained["frozen.weight"], three.seen("unfrozen-ddp")[0]["first"]["frozen.weight"])
    assert_close(trained, three.model("unfrozen-averaging"), 1e-12)
    assert are_identical(rank["after_step"][7] for rank in three.seen("unfrozen-powersgd"))


def test_an_unfrozen_layer_may_be_sparse_unused_or_overflow_on_one_rank(three):
    ranks = three.seen("unfrozen-oddly")
    # Rank 0's gradient of 3 is a mean of 1. The second step overflows, and every rank skips it.
    assert [rank["table"] for rank in ranks] == [[-1.0, 0.0]] * 3
    assert [rank["scale"] for rank in ranks] == [2.0] * 3


def test_fsdp_is_ddp_with_accumulation_and_clipping(three):
    # In clipping, an older torch adds its epsilon to each shard's norm.
    tolerance = 1e-12 if torch.__version__ >= "2.13" else 1e-9
    assert_close(three.model("accumulated-fsdp"), three.model("accumulated-ddp"), tolerance)


def test_averaging_meets_every_fifth_step_and_at_the_end_of_an_epoch(three):
    ranks = three.seen("averaging")
    met = [step for step in range(1, 22) if are_identical(rank["after_step"][step] for rank in ranks)]
    assert met == [5, 7, 10, 14, 15, 20, 21]


@pytest.mark.parametrize(("how", "step"), [("by hand", 2), ("evaluate", 4)])
def test_averaging_meets_before_a_validation(three, how, step):
    ranks = three.seen("validated")
    assert not are_identical(rank["after_step"][step] for rank in ranks)
    assert are_identical(rank["validated"][how] for rank in ranks)


@pytest.mark.parametrize(("name", "step"), [("last", 3), ("best", 2)])
def test_a_model_that_is_saved_between_two_averages_is_an_average(three, name, step):
    apart = [rank[step] for rank in three.seen(name)]
    assert not are_identical(apart)
    assert_close(three.model(name)["weight"], torch.stack(apart).mean(0), 1e-12)


def test_optimizer_state_is_averaged_only_on_request(three):
    for name, is_averaged in (("averaging", False), ("with-state", True)):
        assert are_identical(rank["optimizer"][-1] for rank in three.seen(name)) == is_averaged


@pytest.mark.parametrize("name", ["sharing", "steered"])
def test_sharing_keeps_weights_and_buffers_identical_at_every_step(three, name):
    ranks = three.seen(name)
    assert all(are_identical(rank["after_step"][step] for rank in ranks) for step in range(1, 22))


@pytest.mark.parametrize(("reduce", "divisor"), [("mean", 3), ("sum", 1)])
def test_sent_plus_residual_is_the_sum_of_the_updates(three, reduce, divisor):
    name = f"watched-{reduce}"
    ranks, model = three.seen(name), three.model(name)
    residuals = [own["replicas"][0]["residuals"] for own in three.saved(name)]
    assert residuals[0]["last.weight"].any()
    for weight in residuals[0]:
        sent = (model[weight] - ranks[0]["first"][weight]) * divisor
        updates = sum(rank["updates"][weight] for rank in ranks)
        assert_close(sent + sum(rank[weight] for rank in residuals), updates, 1e-12)


@pytest.mark.parametrize("name", STRATEGIES)
def test_frozen_unused_and_tied_parameters_and_batch_norm(three, name):
    model, first = three.model(name), three.seen(name)[0]["first"]
    unchanged = {key for key in model if torch.equal(model[key], first[key])}
    assert unchanged == {"constant", "frozen.weight", "frozen.bias", "unused.weight", "unused.bias"}
    assert torch.equal(model["tied.0.weight"], model["tied.1.weight"])
    assert model["noise.0.num_batches_tracked"] == 21
    assert three.seen(name)[0]["valid"] < three.seen(name)[0]["valid_before"]


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_that_is_resumed_three_times_equals_the_unbroken_one(three, name):
    assert three.seen(f"{name}-broken")[0]["resumed_from"] == BREAKS[-1]
    assert_close(three.model(f"{name}-broken"), three.model(name))


@pytest.mark.slow
def test_a_killed_task_ends_as_the_unbroken_run(tmp_path, dataset, three):
    """One strategy stands for all: each one's resume is tested above, without a launch of its own."""
    strategy = ParameterSharing()
    arguments = {"args": ["--kill-at", 9], "dataset": dataset, "nproc_per_node": 3, "strategy": strategy}
    task = Task(tmp_path, script=str(SCRIPTS / "strategies.py"), collect_stats=True, **arguments)
    with pytest.raises(SignalError, match="SIGKILL"):
        task.run()

    result = task.run()

    assert result["resumed_from"] == 9
    assert_close(load_file(result["model_uri"]), three.model(result["stats"]["strategy"]))
    assert result["stats"]["timeline_uri"] in task.log


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("averaging", "Merged the weights of 3 ranks, averaged over their last 64 rows."),
        ("sharing", "Merged the residuals of 3 ranks"),
        ("powersgd", "Merged the compression errors of 3 ranks"),
        ("fsdp", "Resharded the state of 3 ranks for 2"),
    ],
)
def test_a_resume_at_another_world_size_says_what_was_merged(two, name, sentence):
    assert sentence in two.log
    assert (two.seen(name)[0]["resumed_from"], max(two.seen(name)[0]["after_step"])) == (9, 21)
    assert two.model(name)


def test_a_resume_on_fewer_ranks_loses_nothing(two, three):
    assert_close(two.model("fsdp"), three.model("fsdp-quiet"), 1e-9)

    def owed(ranks, part):
        states = [own["replicas"][0][part] for own in ranks]
        return {key: sum(state[key] for state in states) / len(states) for key in states[0]}

    for name, part in (("sharing", "residuals"), ("powersgd", "errors")):
        assert_close(owed(two.saved(name), part), owed(two.saved(name, 0), part), 1e-12)
    apart = torch.stack([rank["after_step"][9] for rank in three.seen("averaging-resized")])
    rows = torch.tensor([own["replicas"][0]["rows"] for own in two.saved("averaging", 0)]).double()
    assert_close(two.seen("averaging")[1]["resumed"], (apart * rows[:, None]).sum(0) / rows.sum(), 1e-12)


def test_each_fsdp_rank_stores_a_third(three):
    files = map(load_file, three.checkpoint("fsdp-resized").glob("*.safetensors"))
    shards = [tensors["model.first.weight"].shape for tensors in files if "model.first.weight" in tensors]
    assert shards == [(8, 3)] * 3


def test_stats_count_the_bytes_and_name_the_slowest_rank(three):
    sent = {name: three.seen(name)[0]["stats"]["bytes_sent"] for name in STRATEGIES}
    first = three.seen("ddp")[0]["first"]
    trained = sum(v.nbytes for k, v in first.items() if not any(w in k for w in UNTRAINED))
    assert sent["ddp"] == 3 * 21 * trained
    assert 0 < sent["sharing"] < sent["averaging"] < sent["ddp"] < sent["fsdp"]
    assert 0 < sent["powersgd"] < sent["ddp"]
    assert all(three.seen(name)[0]["stats"]["exchange_seconds"] > 0 for name in STRATEGIES)
    assert three.seen("slow")[0]["stats"]["slowest_rank"] == 1
    assert "rank 1 was the slowest" in three.log


def test_the_timeline_has_a_track_for_each_rank(three):
    stats = three.seen("slow")[0]["stats"]
    events = [e for e in json.loads(Path(stats["timeline_uri"]).read_text())["traceEvents"] if e["ph"] == "X"]
    for rank in range(3):
        track = [event for event in events if event["pid"] == rank]
        assert {event["name"] for event in track} >= {"data", "compute", "exchange"}
        assert [event["ts"] + event["dur"] for event in track[:-1]] == [event["ts"] for event in track[1:]]
    compute = sum(event["dur"] for event in events if event["name"] == "compute")
    assert compute / 3e6 == pytest.approx(stats["compute_seconds"], abs=0.002)
    assert "timeline_uri" not in three.seen("ddp")[0]["stats"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nan", "NonFiniteLossError: The update of step 2 on rank 1"),
        ("early", "Make the optimizer after run.wrap"),
        ("switched", "saved under strategy 'sharing', and this run uses 'averaging'"),
    ],
)
def test_a_mistake_is_named_on_every_rank(three, name, message):
    assert all(message in rank["error"] for rank in three.seen(name))
