"""Scripts that shard their models themselves, on two ranks."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from airflow_torch.errors import AirflowTorchError, DamagedDataError
from tests.support.training import Task, regression_dataset

# Three trainings that must end alike. Only the last is broken, between its checkpoints of steps 4 and 8.
SCRIPT = """
    import os, resource, torch
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    from airflow_torch import training

    for fit in (1, 2, 3):
        with training.start() as run:
            rows = run.loader(global_batch_size=20)
            model = fully_shard(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double())
            model = run.wrap(model) if fit == 2 else model
            optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
            notes = {"ballast": torch.zeros(1 << 18)}
            resumed = run.resume(model=model, optimizer=optimizer, rows=rows, notes=notes)
            for batch in rows:
                run.backward((model(batch["x"]).squeeze(1) - batch["y"]).square().mean())
                run.step(optimizer)
                if (fit, run.global_step, resumed) == (3, 7, None):
                    run._checkpoints.manager.wait()
                    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 19, 1 << 19))
                if fit == 3:
                    run.checkpoint(every=4)
            run.save_model(model)
"""


@pytest.mark.slow
def test_it_outlasts_a_full_disk_and_a_lost_file(tmp_path):
    task = Task(tmp_path, SCRIPT, dataset=regression_dataset(tmp_path / "data"), nproc_per_node=2)
    task.context["ti"].try_number = 1
    with pytest.raises(AirflowTorchError) as full:
        task.run()
    [folder] = tmp_path.glob("workspace/runs/**/checkpoints/fit-3")
    assert full.type is AirflowTorchError
    assert re.search(f"no room to write the checkpoint of step 8 to {folder}: the disk at /", str(full.value))

    [file] = folder.glob("*-step-4/rank-1.pt")
    file.rename(tmp_path / "aside")
    before, task.context["ti"].try_number = set(folder.rglob("*")), 2
    with pytest.raises(DamagedDataError, match=r"none of them loads.*rank-1\.pt is missing"):
        task.run()
    assert set(folder.rglob("*")) == before

    (tmp_path / "aside").rename(file)
    task.context["ti"].try_number = 3
    result = task.run()

    assert result["resumed_from"] == 4
    for unbroken in ("fit-1", "fit-2"):
        expected = load_file(Path(result["output_uri"], unbroken, "model.safetensors"))
        torch.testing.assert_close(load_file(result["model_uri"]), expected, rtol=0, atol=0)


OTHER_LAYOUTS = """
    import torch
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from airflow_torch import training

    with training.start() as run:
        hybrid, parallel = (nn.Sequential(nn.Linear(3, 6), nn.Linear(6, 2)) for _ in range(2))
        fully_shard(hybrid, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards")))
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        parallelize_module(parallel, init_device_mesh("cpu", (2,)), plan)
        weights = [*hybrid.parameters(), *parallel.parameters()]
        expected = [weight.full_tensor().detach().clone() for weight in weights]
        run.resume(hybrid=hybrid, parallel=parallel)
        run.log(error=0)
        run.checkpoint(best="error")
        for weight in weights:
            nn.init.zeros_(weight)
        run.restore_best()
        run.log(restored=sum(weight.full_tensor().equal(old) for weight, old in zip(weights, expected)))
"""


@pytest.mark.slow
def test_weights_come_back_on_a_mesh_that_replicates_and_under_tensor_parallelism(tmp_path):
    assert Task(tmp_path, OTHER_LAYOUTS, nproc_per_node=2).run()["metrics"] == {"error": 0, "restored": 8}
