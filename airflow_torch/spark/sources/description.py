"""Names a source and its state, for the manifest, the log and the tab. It shows no secret."""

import re
from typing import Any

from airflow_torch.masking import SecretFinder
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.spark.sources.config import SourceConfig, listing_state
from airflow_torch.storage.hashing import digest

MOST_NAMED = 20
# Of a URL in any other form, only the driver's name.
_DATABASE = re.compile(r"jdbc:\w+(://[\w.-]+(:\d+)?(/[\w.-]*)?(?=[?;]|$))?")


def name_sources(source: Source) -> list[str]:
    """A query and a URL's parameters may hold anything, so they are left out."""
    names = [str(one.location) for one in source.all_listings]
    if database := _DATABASE.match(source.jdbc.get("url", "")):
        names.append(database[0])
    texts = (source.table, source.sql, source.jdbc.get("dbtable"), source.jdbc.get("query"))
    for text in filter(None, texts):
        names.append(text if re.fullmatch(r"[\w.`\"-]+", text) else f"a query with the digest {digest(text)}")
    return list(map(SecretFinder().mask, list(dict.fromkeys(names))[:MOST_NAMED]))


def describe_source(config: SourceConfig) -> dict[str, Any]:
    """As it is now. A reused dataset may have been built from the same files under another window."""
    source, listings = config.source, config.source.all_listings
    files = {entry.location: entry.size for one in listings for entry in one.files or ()}
    described = {
        "names": name_sources(source),
        "name_count": len({one.location for one in listings}),
        "format": ", ".join(dict.fromkeys(map(_format, listings)))
        or ("jdbc" if source.jdbc else "Spark SQL"),
        "snapshot": _snapshot(config),
        "window": " and ".join(map(str, source.window)),
    }
    if source.is_listed:
        outside = source.files_outside_window
        described |= {"files": len(files), "bytes": sum(files.values()), "files_outside_window": outside}
    return described


def _format(listing: Listing) -> str:
    return listing.snapshot.described["format"] if listing.snapshot else listing.format


def _snapshot(config: SourceConfig) -> str | None:
    """Two tasks that show the same have read the same rows. None where nothing tells."""
    listings = config.source.all_listings if config.source.is_listed else []
    tables = [one.snapshot.described for one in listings if one.snapshot]
    states = [
        f"version {one['version']}" if "version" in one else f"id {one['snapshot_id']}" for one in tables
    ]
    if plain := [listing_state(one) for one in listings if not one.snapshot]:
        states.append(f"listing {digest(plain)[:8]}")
    if config.source_version is not None:
        states.append(SecretFinder().mask(config.source_version))
    return ", ".join(states[:MOST_NAMED]) or None
