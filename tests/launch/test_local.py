import pytest

from tests.launch.contract import LauncherContract
from tests.support.unbroken import FIXTURES

pytestmark = pytest.mark.slow

dataset, unbroken = FIXTURES


class TestContract(LauncherContract):
    @pytest.fixture
    def on_two_ranks(self):
        return {"nproc_per_node": 2}
