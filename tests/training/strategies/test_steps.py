"""What must work in a step under every strategy, on two real ranks. tests/gpu runs these on a GPU too."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_torch.cli.gpu_checks import write_rows
from tests.scripts import steps


def run_steps(folder, ranks, backend):
    write_rows(folder)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", steps.__name__, folder, backend]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=300)
    return [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_steps(tmp_path_factory.mktemp("steps"), 2, "eager")


@pytest.mark.parametrize("order", ["first", "last"])
@pytest.mark.parametrize("strategy", steps.STRATEGIES)
def test_compile_autocast_and_a_fused_optimizer_train_and_recompile_once(ranks, strategy, order):
    seen = [rank[f"{strategy} compiled {order}"] for rank in ranks]
    for one in seen:
        # torch's own: once for the first size of batch, and once more for all others.
        graphs = one["graphs"][0]
        assert graphs == 1 or (graphs == 2 and strategy in ("fsdp", "hsdp"))  # whose hook is one more
        assert one["graphs"] == [graphs] * 6 + [2 * graphs] * 8
        assert one["fit"] > (0.3 if strategy == "sharing" else 0.9)  # which moves by one threshold a step
        assert one["weights"] == seen[0]["weights"]
        assert one["buffers"][:2] == [0.10000000149011612, -float("inf")]
        assert one["buffers"] == seen[0]["buffers"] or strategy in ("ddp", "powersgd")


@pytest.mark.parametrize("strategy", ["ddp", "averaging", "sharing", "powersgd"])
def test_a_sparse_gradient_is_clipped_and_exchanged_as_a_dense_one(ranks, strategy):
    for rank in ranks:
        sparse, dense = rank[f"{strategy} tables"]
        assert sparse == pytest.approx(dense, abs=1e-5)


def test_a_model_does_not_outlive_its_run(ranks):
    assert ranks[0]["freed"] == dict.fromkeys(steps.STRATEGIES, True)


def test_a_step_does_not_wait_for_the_other_ranks(ranks):
    assert [rank["ahead"] for rank in ranks] == [False] + [True] * (len(ranks) - 1)


def test_slow_steps_stop_together_within_a_step_of_the_signal(ranks):
    assert {rank["stopped"] for rank in ranks} == {3 if len(ranks) == 1 else 4}


def test_a_loss_that_is_not_finite_is_traced_to_its_step_and_rank(ranks):
    [(message, step)] = {tuple(rank["not finite"]) for rank in ranks}
    assert f"step 40 on rank {len(ranks) - 1} " in message
    assert step < 100
