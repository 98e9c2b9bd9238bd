"""The tests of a step under every strategy, with kernels that Inductor compiles."""

import pytest

from tests.training.strategies import test_steps

globals().update({name: test for name, test in vars(test_steps).items() if name.startswith("test_")})


@pytest.fixture(scope="module", params=[1, 2], ids=["1_rank", "2_ranks"])
def ranks(request, tmp_path_factory):
    return test_steps.run_steps(tmp_path_factory.mktemp("steps"), request.param, "inductor")
