"""One barrier task: meets the other nodes, and runs an agent as its child.

YARN and Kubernetes may end a container before the ranks' last save.
"""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import pyarrow as pa
from pyspark import BarrierTaskContext

from airflow_torch.errors import ConfigurationError
from airflow_torch.host.cgroups import machine_limits
from airflow_torch.node.agent_process import AgentProcess
from airflow_torch.node.job import JobSpec, NodeSpec
from airflow_torch.node.network import meet_peers
from airflow_torch.node.setup import bundle_file
from airflow_torch.spark.errors import forward_errors_to_driver

THREADS = "OMP_NUM_THREADS"


@dataclass(frozen=True)
class BarrierTask:
    job: JobSpec
    bundle: bytes = field(repr=False)
    driver_host: str | None
    leases_gpus: bool  # where Spark runs inside the task, and so allocates none
    keeps_threads: bool  # the user has set the executors' OMP_NUM_THREADS

    def run(self, _: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with forward_errors_to_driver(), bundle_file(self.bundle) as bundle:
            context = BarrierTaskContext.get()
            node = NodeSpec(
                context.partitionId(), bundle=bundle, allocated_gpus=self._allocated_gpus(context)
            )
            known_as = context.getTaskInfos()[node.index].address.rpartition(":")[0]
            node = meet_peers(node, context.allGather, known_as, self.driver_host)
            with _override_threads(self._threads(context)):
                agent = AgentProcess(self.job, node)
            with closing(agent):
                agent.wait()
        yield pa.record_batch({"node": [node.index]})

    def _threads(self, context: BarrierTaskContext) -> str | None:
        """For each rank, or None to choose as on any host. PySpark's own value is meant for one process."""
        if self.keeps_threads:
            return os.environ.get(THREADS)
        ranks = self.job.nproc_per_node
        if context.cpus() > 1:
            return str(max(1, context.cpus() // ranks))
        hosts = [task.address.rpartition(":")[0] for task in context.getTaskInfos()]
        neighbours = hosts.count(hosts[context.partitionId()])
        return str(max(1, machine_limits()[0] // neighbours)) if neighbours > 1 and ranks == 1 else None

    def _allocated_gpus(self, context: BarrierTaskContext) -> list[str] | None:
        wanted = self.job.gpus_per_node
        if not wanted or self.leases_gpus:
            return None
        granted = context.resources().get("gpu")
        addresses = list(granted.addresses) if granted else []
        if len(addresses) < wanted:
            raise ConfigurationError(
                f"gpus_per_node is {wanted}, and Spark gave the task on {socket.gethostname()} "
                f"{len(addresses)}. Set spark.task.resource.gpu.amount and "
                f"spark.executor.resource.gpu.amount to {wanted}; with Spark Connect, on its server."
            )
        return addresses[:wanted]


@contextmanager
def _override_threads(threads: str | None) -> Iterator[None]:
    """Only for the block, as Spark gives this process other tasks afterwards."""
    before = os.environ.pop(THREADS, None)
    os.environ.update({THREADS: threads} if threads else {})
    try:
        yield
    finally:
        os.environ.pop(THREADS, None)
        os.environ.update({THREADS: before} if before else {})
