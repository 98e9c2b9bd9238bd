"""Fits the features on `train`.

The fit is always that of all rows, since it merges the statistics of the stored parts with those of the new
ones. A stored part then stands if the fitted features would encode its rows as they did.
"""

import logging
from collections.abc import Mapping
from typing import Any

from airflow_torch.datasets.columns.fields import select_schema
from airflow_torch.errors import ConfigurationError
from airflow_torch.prepare.chunks import plan_chunks
from airflow_torch.prepare.encoding.fitted import Fitted
from airflow_torch.prepare.encoding.fitting import FeatureFitter
from airflow_torch.prepare.encoding.part_statistics import Encoding, EncodingUse, PartStatistics
from airflow_torch.prepare.output import UnitOutput
from airflow_torch.prepare.steps.transform import FeatureRows
from airflow_torch.prepare.steps.work import Work
from airflow_torch.prepare.tasks import FitTask

log = logging.getLogger(__name__)


def fit(
    work: Work, rows: FeatureRows, fitter: FeatureFitter
) -> tuple[dict[str, Fitted], dict[UnitOutput, EncodingUse]]:
    empty = fitter.copy_for_task()
    _gather_statistics(work, rows, empty)

    def statistics(output: UnitOutput) -> PartStatistics:
        """Unpacked when needed, since the counts of all units may not fit into memory."""
        assert output.statistics is not None
        return PartStatistics.from_bytes(output.statistics, empty)

    fitter.merge(statistics(one).train for one in work.outputs)
    fitter.start_recount()
    if fitter.columns:
        log.info("Counting again in all of 'train', as %s have too many values.", fitter.columns)
        trains = ({"train": splits.get("train", [])} for splits in rows.readers(work.outputs))
        fitter.merge(work.mapper(_fit_task(work, rows, fitter), plan_chunks(*trains)))
    fitted = fitter.fit(work.config.earlier)
    encoding = Encoding(fitted, work.config.earlier)
    return fitted, {one: encoding.use_by(statistics(one)) for one in work.outputs}


def drop_outdated(work: Work, rows: FeatureRows, uses: Mapping[UnitOutput, EncodingUse]) -> None:
    """Keep the parts whose rows would be encoded as they were."""
    changed: dict[str, None] = {}
    outdated = [one for one in work.outputs if one.part and one.digests != uses[one].digests]
    for output in outdated:
        changed |= dict.fromkeys(n for n, now in uses[output].digests.items() if output.digests[n] != now)
        output.part = None
    for output, use in uses.items():
        output.digests, output.seen = use.digests, rows.schema
    work.store.find_alike(outdated)
    if count := sum(one.part is None for one in outdated):
        cure = "" if work.config.earlier else " fitted_from would hold them still."
        work.explain(
            f"{count} of {len(work.outputs)} parts are encoded again, as the scales or ids of "
            f"{list(changed)} have changed for their rows.{cure}"
        )


def check_fittable(splits: Mapping[str, Any], fitter: FeatureFitter) -> None:
    if fitter.columns and "train" not in splits:
        raise ConfigurationError(
            f"Features are fitted on the split 'train', and the dataset has only {list(splits)}. "
            "Name one split 'train'."
        )


def _gather_statistics(work: Work, rows: FeatureRows, empty: FeatureFitter) -> None:
    outputs, chunks = work.unstored(), []
    if outputs and empty.columns:
        log.info("Fitting on %d columns of 'train'.", len(empty.columns))
        has_ids = bool(empty.counts())
        chunks = [c for c in plan_chunks(*rows.readers(outputs)) if c.split == "train" or has_ids]
    for output, results in work.by_unit(_fit_task(work, rows, empty), chunks, outputs):
        gathered = PartStatistics.empty(empty)
        for chunk, counted in results:
            (gathered.train if chunk.split == "train" else gathered.held_out).merge([counted])
        output.statistics = gathered.to_bytes()


def _fit_task(work: Work, rows: FeatureRows, fitter: FeatureFitter) -> FitTask:
    schema = select_schema(rows.schema, fitter.columns)
    return FitTask(schema, fitter.copy_for_task(), work.writer.folder / "counts")
