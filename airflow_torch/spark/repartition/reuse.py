"""The key under which a repartition's result is found again."""

import logging

from airflow_torch import __version__
from airflow_torch.contracts.digests import digest
from airflow_torch.shipping.fingerprint import Unfingerprintable, fingerprint_code, fingerprint_folder
from airflow_torch.shipping.imports import importable
from airflow_torch.spark.repartition.plan import Plan
from airflow_torch.spark.settings import SparkSettings
from airflow_torch.spark.sources.listing import Listing

log = logging.getLogger(__name__)

_READING_VERSION = 2  # raise it when the same files come to give other values


def reuse_key(plan: Plan, settings: SparkSettings) -> str | None:
    """None where a change of the inputs could go unseen."""
    source = plan.source
    if not source.is_listed and plan.source_version is None:
        log.info("The source has no list of files, so it is read every time. Set source_version to reuse.")
        return None
    try:
        with importable(plan.code):
            refine = fingerprint_code((plan.refine, dict(plan.refine_kwargs)))
    except Unfingerprintable as error:
        log.warning("The dataset is built every time, since a change of refine could go unseen: %s.", error)
        return None
    return digest(
        {
            "made_by": ["repartition", __version__, _READING_VERSION],
            "max_bad_rows": plan.max_bad_rows,
            "files": [[split, list(map(_describe, part))] for split, part in source.listings.items()],
            "source": [source.table, source.sql, source.options, source.schema, plan.source_version],
            **({"jdbc": [[k, v] for k, v in source.jdbc.items() if k != "password"]} if source.jdbc else {}),
            "refine": [refine, plan.code and fingerprint_folder(plan.code)],
            "splits": [plan.splits.names, plan.splits.fractions, plan.splits.predicates, plan.key],
            "layout": [plan.seed, plan.shuffle, plan.shard_bytes, plan.num_shards],
            # A Spark Connect URL ends in credentials, which may change while the data does not.
            "spark": [(settings.master or "").partition(";")[0], sorted(settings.conf.items())],
        }
    )


def _describe(listing: Listing) -> list[object]:
    files = [[entry.location.uri, entry.size, entry.revision] for entry in listing.files or ()]
    return [listing.location.uri, listing.format, files]
