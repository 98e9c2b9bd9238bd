"""Finds the address and interface by which the other nodes reach this one. It sends no packet."""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.host_locks import boot_id

LOOPBACK = "127.0.0.1"


def identity() -> str:
    """The same for processes that share a loopback interface."""
    return f"{boot_id()} {Path('/proc/self/ns/net').readlink()}"


def own_address(known_as: str, driver_host: str | None) -> str | None:
    """The one that Spark knows this host by, unless that is loopback; else the one towards the driver."""
    candidates = [_resolve(known_as), _source_towards(driver_host)]
    return next(
        (address for address in candidates if address in _interfaces() and not _is_loopback(address)), None
    )


def choose_address(mine: dict[str, Any], peers: list[dict[str, Any]]) -> str:
    """Each is a node's `identity` as "network" and its `own_address` as "address"."""
    others = [peer for peer in peers if peer["network"] != mine["network"]]
    if not others:
        return LOOPBACK
    candidates = [mine["address"], *(_source_towards(peer["address"]) for peer in others)]
    if address := next((address for address in candidates if address and not _is_loopback(address)), None):
        return address
    raise ConfigurationError(
        f"{socket.gethostname()} knows no address of its own that other nodes can reach. "
        "Set SPARK_LOCAL_IP for its Spark worker."
    )


def interface_of(address: str) -> str:
    return _interfaces()[address]


def free_port() -> int:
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
