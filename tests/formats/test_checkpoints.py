"""A training that a release has left unfinished ends where an unbroken one does."""

import itertools
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.formats.checkpoints import DATASET, LAST_STEP, SAVED_STEP, train
from tests.formats.order import REFERENCE


@pytest.mark.slow
@pytest.mark.parametrize("kinds", ["ddp", "lightning,trainer"])
def test_it_resumes_to_the_weights_of_an_unbroken_run(tmp_path, kinds):
    releases = {"v1": REFERENCE} | ({"v2": "unbroken"} if kinds == "ddp" else {})
    samples = Path(__file__).parent
    shutil.copytree(samples / "v1" / DATASET, tmp_path / DATASET)
    for release in releases:
        shutil.copytree(samples / release / "unfinished", tmp_path / release)

    log = train(tmp_path, kinds, LAST_STEP, *releases, *releases.values())

    resumed = list(itertools.product(releases, kinds.split(",")))
    assert log.count(f"from the checkpoint of step {SAVED_STEP}") == len(resumed)
    for release, kind in resumed:
        torch.testing.assert_close(
            *(load_file(tmp_path / one / kind / "model.safetensors") for one in (release, releases[release]))
        )
