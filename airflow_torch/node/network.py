"""Finds the address and interface by which the other nodes reach this one. It sends no packet."""

import ipaddress
import json
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from airflow_torch.errors import ConfigurationError
from airflow_torch.node.job import NodeSpec
from airflow_torch.storage.host_locks import boot_id

LOOPBACK = "127.0.0.1"


def meet_peers(
    node: NodeSpec, all_gather: Callable[[str], list[str]], known_as: str, towards: str | None
) -> NodeSpec:
    """With its address, and that of the rendezvous. `all_gather` gives each node the texts of all.

    :param known_as: the name that the back end knows this host by
    :param towards: another host of the cluster, for when that name means loopback here
    """
    mine = {"network": _identity(), "address": _own_address(known_as, towards)}
    address = _choose_address(mine, [json.loads(peer) for peer in all_gather(json.dumps(mine))])
    offers = map(json.loads, all_gather(json.dumps([address, _free_port(), node.index])))
    # torch gives rank 0 to the first address. Its node tends to finish last, so it keeps the store.
    host, port, store_index = min(offers)
    return replace(
        node,
        rendezvous=f"{host}:{port}",
        address=address,
        hosts_rendezvous=store_index == node.index,
        interface=_interfaces()[address],
    )


def _identity() -> str:
    """The same for processes that share a loopback interface."""
    return f"{boot_id()} {Path('/proc/self/ns/net').readlink()}"


def _own_address(known_as: str, towards: str | None) -> str | None:
    candidates = [_resolve(known_as), _source_towards(towards)]
    return next(
        (address for address in candidates if address in _interfaces() and not _is_loopback(address)), None
    )


def _choose_address(mine: dict[str, Any], peers: list[dict[str, Any]]) -> str:
    others = [peer for peer in peers if peer["network"] != mine["network"]]
    if not others:
        return LOOPBACK
    candidates = [mine["address"], *(_source_towards(peer["address"]) for peer in others)]
    if address := next((address for address in candidates if address and not _is_loopback(address)), None):
        return address
    raise ConfigurationError(
        f"{socket.gethostname()} knows no address of its own that other nodes can reach. "
        "Have its name resolve to one there, or on Spark, set SPARK_LOCAL_IP for its worker."
    )


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _interfaces() -> dict[str | None, str]:
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }


def _resolve(host: str | None) -> str | None:
    with suppress(OSError):
        return socket.gethostbyname(host) if host else None
    return None


def _source_towards(host: str | None) -> str | None:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        if address := _resolve(host):
            probe.connect((address, 9))  # only looks up the route
            return probe.getsockname()[0]
    return None


def _is_loopback(address: str | None) -> bool:
    return address is not None and ipaddress.ip_address(address).is_loopback
