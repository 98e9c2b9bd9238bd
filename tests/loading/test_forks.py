"""A forked child and its parent's garbage. Each test has an interpreter of its own, for a known heap."""

import subprocess
import sys

from tests.support.training import regression_dataset

AFTER_A_TRAINING = """
import gc, os, sys, weakref

gc.set_threshold(1 << 30)  # so that only this script collects
# Stands for a collection that falls due in a hook that runs before ours, as threading's does.
os.register_at_fork(after_in_child=lambda: gc.isenabled() and gc.collect())

import torch
from airflow_torch import training

def train():
    with training.start() as run:
        model = run.wrap(torch.nn.Linear(3, 1))
        model.cycle = [model]
        return weakref.ref(model)

def collect(batch):
    gc.collect()
    assert model() is not None
    return batch

train()  # torch's lazy imports keep the first group for good
model = train()
rows = training.Loader(sys.argv[1], batch_size=8)
options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
assert len(list(torch.utils.data.DataLoader(rows, batch_size=None, collate_fn=collect, **options))) == 10
assert model() is not None
gc.collect()
assert model() is None
"""

COLLECTOR = """
import gc, os, weakref
from concurrent.futures import ThreadPoolExecutor
from airflow_torch.loading.forks import keep_garbage_from_children

keep_garbage_from_children()

class Cycle:
    def __init__(self):
        self.itself = self

def fork(is_enabled, depth=2):
    if not (child := os.fork()):
        own = weakref.ref(Cycle())
        gc.collect()
        is_right = own() is None and gc.isenabled() == is_enabled
        os._exit(0 if is_right and (depth == 1 or fork(is_enabled, depth - 1)) else 1)
    return os.waitpid(child, 0)[1] == 0

gc.freeze()
for is_enabled in (True, False):
    gc.enable() if is_enabled else gc.disable()
    assert fork(is_enabled)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(fork, [is_enabled] * 20))
    assert gc.isenabled() == is_enabled
assert gc.get_freeze_count() > 1000
"""


def test_a_worker_leaves_the_process_group_of_an_earlier_training_alone(tmp_path):
    command = [sys.executable, "-c", AFTER_A_TRAINING, regression_dataset(tmp_path, 80)]
    subprocess.run(command, check=True, cwd=tmp_path, timeout=120)


def test_both_sides_of_a_fork_collect_their_own_garbage_as_the_script_chose():
    subprocess.run([sys.executable, "-c", COLLECTOR], check=True, timeout=120)
