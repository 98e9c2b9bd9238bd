"""These fail when torch moves a private name that hang detection reads."""

import torch
import torch.distributed as dist

from airflow_torch.rank.torch_internals import count_collectives, running_modules


def test_each_collective_is_counted():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    before = count_collectives()

    dist.all_reduce(torch.zeros(1))

    assert count_collectives() == before + 1


def test_a_running_module_is_seen():
    class Probe(torch.nn.Module):
        def forward(self):
            return running_modules()

    assert (len(running_modules()), len(Probe()())) == (0, 1)
