"""Stops a dataset whose new rows have drifted, and goes on stopping them after a merge has hidden them."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.commit import begin_dataset
from airflow_torch.datasets.parts import find_parts, record_part
from airflow_torch.prepare.drift import Drift, DriftLimits
from airflow_torch.prepare.profile import Profile
from airflow_torch.prepare.units import Unit
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location

log = logging.getLogger(__name__)

# Its parts have no rows. Each lists the units that were stopped, with their profiles, for one model.
_STOPPED_FAMILY = digest("stopped by drift")


def check_drift(
    today: Profile,
    fitted: Profile,
    limits: DriftLimits,
    units: Sequence[Unit],
    workspace: Location,
    show: Callable[[Drift], None],
) -> None:
    """`show` gets the comparison, also where it then raises."""
    if len(units) == 1:
        log.info("The input is one part, so drift is measured on all its rows, and not only on new ones.")
    key = digest([part["key"] for part in fitted["parts"]])
    record = find_parts(workspace, _STOPPED_FAMILY, [key]).get(key)
    earlier: list[dict[str, Any]] = record.details["stopped"] if record else []
    hidden = [one for one in earlier if any(set(one["sources"]) < set(unit.sources) for unit in units)]
    drift = Drift(today, fitted, limits, [one["profile"] for one in hidden])
    show(drift)
    if drift.stopped:
        entries = {one["profile"]["key"]: one for one in earlier} | {
            unit.key: {"sources": unit.sources, "profile": drift.stopped[unit.key]}
            for unit in units
            if unit.key in drift.stopped
        }
        with begin_dataset(workspace, None) as attempt:
            folder = attempt.part_folder(_STOPPED_FAMILY, key)
            record_part(folder, pa.schema([]), {}, details={"stopped": list(entries.values())})
    drift.check()
