"""Which rows a job is asked to read, checked before Spark starts, and the reuse key that follows."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_torch import __version__
from airflow_torch.packaging.fingerprint import fingerprint_folder, fingerprint_for_reuse
from airflow_torch.packaging.imports import importable
from airflow_torch.sources.listing import Listing, Source
from airflow_torch.spark.settings import SparkSettings
from airflow_torch.storage.hashing import digest

log = logging.getLogger(__name__)

_REUSE_KEY_VERSION = 5  # raise it when the same files come to give other values


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    source: Source
    refine: Callable[..., Any] | None = None
    refine_kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    source_version: str | None = None
    code: Path | None = None

    @property
    def sql_texts(self) -> list[str]:
        source = self.source
        return [text for text in (source.table, source.sql, source.jdbc.get("dbtable")) if text]

    @property
    def has_expressions(self) -> bool:
        """Whether the user has a part in Spark's plan, which may then read more than the source."""
        return self.refine is not None or bool(self.sql_texts)

    def _build_reuse_key(self, job: str, settings: SparkSettings, own: Mapping[str, Any]) -> str | None:
        """None where a change of the inputs could go unseen. `own` is what else the result depends on."""
        files = [[split, list(map(listing_state, part))] for split, part in self.source.listings.items()]
        arguments = self._digest_arguments(job, settings, own)
        return arguments and digest([arguments, files])

    def _digest_arguments(self, job: str, settings: SparkSettings, own: Mapping[str, Any]) -> str | None:
        """The reuse key, less the files."""
        source = self.source
        if not source.is_listed and self.source_version is None:
            log.info(
                "The source has no list of files, so it is read every time. Set source_version to reuse."
            )
            return None
        if (refine := self.fingerprint("refine", (self.refine, dict(self.refine_kwargs)))) is None:
            return None
        jdbc = [[name, value] for name, value in source.jdbc.items() if name != "password"]
        return digest(
            {
                "made_by": [job, __version__, _REUSE_KEY_VERSION],
                "max_bad_rows": source.max_bad_rows,
                "source": [source.table, source.sql, source.options, source.schema, self.source_version],
                "jdbc": jdbc,
                "refine": [refine, self.code and fingerprint_folder(self.code)],
                "remote": source.is_remote,  # the manifest must tell of it
                **own,
                # A Spark Connect URL ends in credentials, which may change while the data does not.
                "spark": [(settings.master or "").partition(";")[0], sorted(settings.conf.items())],
            }
        )

    def fingerprint(self, name: str, users_code: Any) -> str | None:
        with importable(self.code):
            return fingerprint_for_reuse(name, users_code)


def listing_state(listing: Listing) -> list[object]:
    """It changes whenever the rows may have."""
    if listing.snapshot:
        return [listing.snapshot.fingerprint]
    if listing.manifest and listing.manifest.has_content_fingerprint:
        return [listing.manifest.fingerprint]  # an identical rebuild lies in another folder
    files = [[entry.location.uri, entry.size, entry.revision] for entry in listing.files or ()]
    return [listing.location.uri, listing.format, files]
