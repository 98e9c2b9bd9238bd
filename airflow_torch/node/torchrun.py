"""torchrun, with stores that listen on the node's own address and nowhere else.

Left alone, each of torch's stores listens on every interface, and takes anyone's word.
It also tells the agent how the ranks ended, by files in the status folder that `rank.reporter` lists.
The agent starts this under the user's Python, which may be older than ours.
"""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.distributed import TCPStore, run
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

_BACKEND = "airflow-torch"
# Another node may still be staging its data. One that fails stops the job by itself.
_TIMEOUT = timedelta(hours=6)


class _Rendezvous(DynamicRendezvousHandler):
    """Serves the ranks a new store in each round: in an old one, they would find dead ranks' addresses."""

    address: str

    def get_backend(self) -> str:
        return _BACKEND

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        info = super().next_rendezvous()
        if info.rank == 0:
            self._ranks_store = _serve(self.address, 0)
            info.store.set(_BACKEND, f"{self.address}:{self._ranks_store.port}")
        address, _, port = info.store.get(_BACKEND).decode().rpartition(":")
        master = rendezvous.RendezvousStoreInfo(address, int(port))
        return rendezvous.RendezvousInfo(info.store, info.rank, info.world_size, master)


def _serve(address: str, port: int) -> TCPStore:
    listener = socket.create_server((address, port))
    port = listener.getsockname()[1]
    return TCPStore(address, port, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach())


def _create_rendezvous(settings: rendezvous.RendezvousParameters) -> _Rendezvous:
    address, _, port = settings.endpoint.rpartition(":")
    is_host = settings.get_as_bool("is_host")
    store = _serve(address, int(port)) if is_host else TCPStore(address, int(port), timeout=_TIMEOUT)
    handler = _Rendezvous.from_backend(
        settings.run_id,
        store,
        C10dRendezvousBackend(store, settings.run_id),
        settings.min_nodes,
        settings.max_nodes,
        settings.local_addr,
        RendezvousTimeout(join=_TIMEOUT),
    )
    handler.address = settings.local_addr
    return handler


def _write_status(pid: int, suffix: str, text: str = "") -> None:
    with suppress(OSError):  # a full disk must not keep torchrun from stopping the ranks
        Path(os.environ["AIRFLOW_TORCH_STATUS"], f"{pid}{suffix}").write_text(text)


def _note_signal(event: str, args: tuple[Any, ...]) -> None:
    """An audit hook. torchrun has no callback for when it stops a rank, which is then no failure of that."""
    if event in ("os.kill", "os.killpg") and args[1]:
        _write_status(args[0], ".stopped")


def main() -> None:
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or the base class serves one of its own
    rendezvous.rendezvous_handler_registry.register(_BACKEND, _create_rendezvous)
    sys.addaudithook(_note_signal)
    try:
        run.main()
    except ChildFailedError as error:
        for failure in error.failures.values():
            _write_status(failure.pid, ".exit", str(failure.exitcode))
        raise


if __name__ == "__main__":
    main()
