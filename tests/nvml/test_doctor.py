"""Which GPUs the doctor trains on. tests/cli has the trainings themselves."""

from airflow_torch.cli import doctor_gpus
from airflow_torch.gpu.inventory import list_gpus
from airflow_torch.gpu.lease import lease_gpus
from tests.support.nvml import GIB, Card, uuid


def test_it_holds_the_free_gpus_and_never_waits_for_a_task(install, monkeypatch):
    def run_checks(ranks, variables):
        return f"{ranks} {variables['CUDA_VISIBLE_DEVICES']} {[gpu.holders for gpu in list_gpus()][2]}"

    monkeypatch.setattr(doctor_gpus, "run_checks", run_checks)
    install([Card(), Card(used=39 * GIB), Card(), Card()], mask="0")
    with lease_gpus(1, None, holder="churn.train", should_stop=lambda: False, on_wait=print):
        assert doctor_gpus.train_on_free_gpus() == "not tried, since no GPU is free"

        install([Card(), Card(used=39 * GIB), Card(), Card()])
        assert (
            doctor_gpus.train_on_free_gpus() == f"on 2 GPUs:\n2 {uuid(2)},{uuid(3)} ('airflow-torch doctor',)"
        )
