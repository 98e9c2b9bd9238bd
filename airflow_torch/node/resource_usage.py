"""What each rank of this node uses, for the task's tab."""

import threading
from contextlib import suppress
from typing import Any

import psutil

from airflow_torch.node.ranks import RankProcess

_GPU_SECONDS = 5.0


class ResourceMonitor:
    """:param devices: the entries of the ranks' CUDA_VISIBLE_DEVICES, if the job has GPUs"""

    def __init__(self, devices: list[str]) -> None:
        self._gpus: dict[int, dict[str, Any]] = {}
        self._closed = threading.Event()
        if devices:
            # A driver in trouble can block for ever, and the agent must stay free to stop the ranks.
            threading.Thread(target=self._follow_gpus, args=(devices,), daemon=True).start()

    def read(self, ranks: list[RankProcess]) -> list[dict[str, Any]]:
        return [self._read_rank(rank) for rank in ranks]

    def close(self) -> None:
        self._closed.set()

    def _read_rank(self, rank: RankProcess) -> dict[str, Any]:
        stats = {"rank": rank.status["rank"], **rank.status["stats"]}
        if rank.process and rank.ended is None:
            with suppress(psutil.Error):
                stats |= {"memory": memory} if (memory := rank.process.memory_info().rss) else {}
            if gpu := self._gpus.get(rank.status["local_rank"]):
                stats["gpu"] = gpu
        return stats

    def _follow_gpus(self, devices: list[str]) -> None:
        from airflow_torch.gpu.driver import read_gpus
        from airflow_torch.gpu.inventory import match_gpus

        while not self._closed.is_set():
            with suppress(Exception):
                gpus = read_gpus("this host")
                for local_rank, device in enumerate(devices):
                    for gpu in match_gpus(device, gpus)[:1]:
                        self._gpus[local_rank] = {
                            "name": f"{gpu.label}: {gpu.name}",
                            "used": gpu.total_memory - gpu.free_memory,
                            "total": gpu.total_memory,
                            "utilization": gpu.utilization,
                        }
            self._closed.wait(_GPU_SECONDS)
