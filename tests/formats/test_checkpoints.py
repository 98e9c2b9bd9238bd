"""A training that a release has left unfinished ends where an unbroken one does."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.formats.checkpoints import DATASET, LAST_STEP, SAVED_STEP, train


@pytest.mark.slow
@pytest.mark.parametrize(("kinds", "releases"), [("ddp", ["v1", "v2"]), ("lightning,trainer", ["v1"])])
def test_it_resumes_to_the_weights_of_an_unbroken_run(tmp_path, kinds, releases):
    samples = Path(__file__).parent
    shutil.copytree(samples / "v1" / DATASET, tmp_path / DATASET)
    for release in releases:
        shutil.copytree(samples / release / "unfinished", tmp_path / release)

    log = train(tmp_path, kinds, LAST_STEP, *releases, "unbroken")

    resumed = list(itertools.product(releases, kinds.split(",")))
    assert log.count(f"from the checkpoint of step {SAVED_STEP}") == len(resumed)
    for release, kind in resumed:
        torch.testing.assert_close(
            *(load_file(tmp_path / one / kind / "model.safetensors") for one in (release, "unbroken"))
        )
