"""Compares locations that may be spelt in several ways."""

import os

from airflow_torch.storage.location import Location, protocol_of


def resolved(location: Location) -> Location:
    """Without symbolic links, and with one scheme for each kind of store. It need not exist."""
    if location.is_local:
        return Location(os.path.realpath(location.uri))
    return Location(f"{protocol_of(location.uri)}://{location.uri.partition('://')[2]}", location.options)


def is_inside(location: Location, folder: Location) -> bool:
    """Whether it is the folder or lies below it, as written or once resolved."""
    pairs = ((location, folder), (resolved(location), resolved(folder)))
    return any(f"{inner.uri}/".startswith(f"{outer.uri}/") for inner, outer in pairs)
