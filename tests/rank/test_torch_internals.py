"""Fails when a release of torch moves a private name that we use."""

import inspect

import torch
import torch.distributed as dist
from torch import nn

from airflow_torch.rank import torch_internals


def test_trees():
    tree = {"a": [1, (2.0,)]}
    assert torch_internals.tree_leaves(tree) == [1, 2.0]
    assert torch_internals.tree_map(max, tree, {"a": [3, (0.0,)]}) == {"a": [3, (2.0,)]}
    assert torch_internals.tree_map_only(int, str, tree) == {"a": ["1", (2.0,)]}


def test_the_child_of_a_compiled_module():
    module = nn.Linear(1, 1)
    compiled = torch.compile(module, backend="eager")
    assert dict(compiled.named_children()) == {torch_internals.COMPILED_CHILD: module}


def test_persistent_buffers_are_those_of_the_state():
    module = nn.BatchNorm1d(2, affine=False)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.register_buffer("unset", None)
    assert torch_internals.persistent_buffers(module).keys() == module.state_dict().keys()


def test_views_and_versions():
    tensor = torch.ones(2)
    assert (torch_internals.is_view(tensor), torch_internals.is_view(tensor[:1])) == (False, True)
    assert torch_internals.tensor_version(tensor) < torch_internals.tensor_version(tensor.add_(1))


def test_the_collectives_of_fsdp():
    for collective in torch_internals.default_fsdp_collectives():
        assert callable(collective.allocate)
        assert list(inspect.signature(collective).parameters)[:2] == ["output_tensor", "input_tensor"]


def test_each_collective_is_counted():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    before = torch_internals.count_collectives()

    dist.all_reduce(torch.zeros(1))

    assert torch_internals.count_collectives() == before + 1


def test_a_running_module_is_seen():
    class Probe(torch.nn.Module):
        def forward(self):
            return torch_internals.running_modules()

    assert (len(torch_internals.running_modules()), len(Probe()())) == (0, 1)
