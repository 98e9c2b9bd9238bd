"""A training that a release has left unfinished ends where an unbroken one does."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.formats.checkpoints import LAST_STEP, SAVED_STEP, train


@pytest.mark.slow
@pytest.mark.parametrize("release", ["v1"])
@pytest.mark.parametrize("kinds", ["ddp", "lightning,trainer"])
def test_it_resumes_to_the_weights_of_an_unbroken_run(tmp_path, release, kinds):
    place, folders = tmp_path / "sample", ("unfinished", "unbroken")
    shutil.copytree(Path(__file__).with_name(release), place)

    log = train(place, kinds, LAST_STEP, *folders)

    assert log.count(f"from the checkpoint of step {SAVED_STEP}") == len(kinds.split(","))
    for kind in kinds.split(","):
        torch.testing.assert_close(
            *(load_file(place / name / kind / "model.safetensors") for name in folders)
        )
