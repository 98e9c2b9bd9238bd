"""torchrun, with stores that listen on the node's own address and nowhere else.

Left alone, each of torch's stores listens on every interface, and takes anyone's word.
The agent starts this under the user's Python, which may be older than ours.
"""

from __future__ import annotations

import os
import socket
from datetime import timedelta

from torch.distributed import TCPStore
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)
from torch.distributed.run import main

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


def _create(settings: rendezvous.RendezvousParameters) -> _Rendezvous:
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


if __name__ == "__main__":
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or the base class serves one of its own
    rendezvous.rendezvous_handler_registry.register(_BACKEND, _create)
    main()
