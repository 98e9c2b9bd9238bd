"""A checkpoint of four ranks, at other world sizes and in other layouts."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch

from tests.support.training import SCRIPTS

pytestmark = pytest.mark.slow

SAVED = [f"{layout}:{layout}" for layout in ("ddp", "fsdp", "hybrid", "parallel", "both", "stages")]
RESUMED = {
    4: [*SAVED, "ddp:fsdp", "fsdp:ddp"],
    3: ["fsdp:fsdp", "ddp:ddp", "ddp:fsdp", "fsdp:ddp", "parallel:parallel"],
    2: [
        "fsdp:fsdp",
        "hybrid:hybrid",
        "both:both",
        "hybrid:fsdp",
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resharding")
    for ranks, cases in RESUMED.items():
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        cases = SAVED + cases if ranks == 4 else cases
        subprocess.run([*command, SCRIPTS / "resharding.py", folder, *cases], check=True, timeout=600)
    return folder


def states(folder, case, ranks, rank):
    """As they were saved, and as they were after the resume."""
    layout, _ = case.split(":")
    names = f"{layout}:{layout}-saved-4", f"{case}-resumed-{ranks}"
    return [torch.load(folder / f"{name}-{rank}.pt") for name in names]


@pytest.mark.parametrize(("ranks", "case"), [(n, case) for n, cases in RESUMED.items() for case in cases])
def test_the_weights_and_the_optimizer_are_equal(folder, ranks, case):
    saved, resumed = states(folder, case, ranks, ranks - 1)
    torch.testing.assert_close(resumed[3], saved[3], rtol=0, atol=0)
    assert len(saved[3][1]) >= 6  # the optimizer has a state


@pytest.mark.parametrize("case", SAVED)
def test_at_the_same_size_training_goes_on_bit_for_bit(folder, case):
    for rank in range(4):
        saved, resumed = states(folder, case, 4, rank)
        torch.testing.assert_close(resumed[5], saved[5], rtol=0, atol=0)
        assert not resumed[5][0]["0.weight"].equal(resumed[3][0]["0.weight"])


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "hybrid"])
def test_each_value_is_written_once_and_by_all_ranks_together(folder, layout):
    weights, optimizer, _ = states(folder, f"{layout}:{layout}", 4, 0)[0][3]
    written, writers = Counter(), set()
    for rank, receipt in enumerate(sorted(folder.glob(f"{layout}/try-*/*.json"))):
        for file in json.loads(receipt.read_text())["files"]:
            for key, (_, sizes) in file.get("chunks", {}).items():
                written[key] += torch.Size(sizes).numel()
                writers |= {rank} if key.startswith(("model.", "optimizer.")) and sizes else set()

    assert all(written[f"model.{name}"] == weight.numel() for name, weight in weights.items())
    assert written["optimizer.state.2.exp_avg"] == optimizer[2]["exp_avg"].numel()
    assert writers == {0, 1, 2, 3}


@pytest.mark.parametrize(("ranks", "case"), [(4, "ddp:ddp"), (3, "fsdp:fsdp"), (3, "fsdp:ddp")])
def test_a_node_fetches_each_file_once(folder, ranks, case):
    by_rank = [
        json.loads((folder / f"{case}-resumed-{ranks}-{rank}.json").read_text()) for rank in range(ranks)
    ]

    assert set(Counter(file for files in by_rank for file in files).values()) == {1}
    assert all(by_rank)
