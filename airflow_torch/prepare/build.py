"""Takes the units of a dataset through the steps of prepare, and commits them with their manifest."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.columns.missing import with_null_texts
from airflow_torch.datasets.columns.packing import unpacked_schema
from airflow_torch.datasets.commit import PendingDataset
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import schema_as_text
from airflow_torch.prepare.bad_rows import record_bad_rows
from airflow_torch.prepare.config import PrepareConfig
from airflow_torch.prepare.encoding.coercion import time_kinds
from airflow_torch.prepare.encoding.fitted import Fitted, dump_features
from airflow_torch.prepare.encoding.fitting import FeatureFitter
from airflow_torch.prepare.encoding.kinds.categorical import FittedCategorical
from airflow_torch.prepare.encoding.kinds.text import FittedText
from airflow_torch.prepare.encoding.part_statistics import EncodingUse
from airflow_torch.prepare.null_texts import find_null_texts
from airflow_torch.prepare.output import Output, UnitOutput
from airflow_torch.prepare.profile import (
    PROFILE_KEY,
    PROFILE_VERSION,
    PartProfile,
    Profile,
    Survey,
    total_spreads,
)
from airflow_torch.prepare.steps.encode import encode
from airflow_torch.prepare.steps.fit import check_fittable, drop_outdated, fit
from airflow_torch.prepare.steps.transform import FeatureRows, store_transformed, transformed_schema
from airflow_torch.prepare.steps.work import Work
from airflow_torch.prepare.tasks import Mapper, ShardWriter
from airflow_torch.prepare.transform import STORED_TRANSFORM_KEY
from airflow_torch.prepare.units import Unit


class Build:
    """One try at a dataset. Call `run`, then `commit`.

    :param explain: gets each reason why stored parts are not reused
    :param family: see `Output`
    :param may_reuse: whether to look for stored parts
    """

    def __init__(
        self,
        source: Dataset,
        units: Sequence[Unit],
        config: PrepareConfig,
        attempt: PendingDataset,
        mapper: Mapper,
        explain: Callable[[str], None],
        *,
        family: str | None,
        may_reuse: bool,
    ) -> None:
        # Before it runs, which may fill its globals with a cache or a client.
        self._stored_transform = config.stored_transform()
        self.outputs = list(map(UnitOutput, units))
        writer = ShardWriter(attempt.folder, config.compression)
        store = Output(attempt, family, writer, mapper, may_reuse=may_reuse)
        store.find(self.outputs, lambda *_: True)
        self._source, self._config = source, config
        self._work = Work(source, config, self.outputs, store, writer, mapper, explain)
        self._fitted: dict[str, Fitted] = {}
        self._details: dict[str, Any] = {}
        if family and may_reuse and len(units) > 1 and not any(one.part for one in self.outputs):
            explain(
                "Building in full: no part of the input has been prepared with these features, this "
                "transform and these column types."
            )

    def run(self) -> Profile | None:
        """Store every unit. Only a dataset with features has a profile."""
        if self._config.features:
            self._stored_schema = self._encode_features()
        else:
            self._stored_schema = store_transformed(self._work)
            self._details["times"] = time_kinds(transformed_schema(self._work))
        self._work.store.unify(self.outputs, self._stored_schema, self._work.explain)
        return self._details.get(PROFILE_KEY)

    def commit(self) -> Dataset:
        transform = self._config.transform
        details = {
            "input": self._source.uri,
            "transform": transform and transform.name,
            **({"transform_kwargs_digest": transform.kwargs_digest} if transform else {}),
            **({STORED_TRANSFORM_KEY: asdict(self._stored_transform)} if self._stored_transform else {}),
            "compression": self._config.compression,
            "input_schema": schema_as_text(self._input_schema()),
            **self._details,
            **record_bad_rows(self._work.bad_rows(), self._work.writer.folder),
            **{
                key: found
                for key, found in self._source.manifest.details.items()
                if key in ("source", "tables")
            },
        }
        features = dump_features(self._fitted)
        return self._work.store.commit(
            self.outputs, self._stored_schema, self._source.rows, features=features, details=details
        )

    def _input_schema(self) -> pa.Schema:
        """Of the rows that the transform or the features get, for a predictor to read raw rows by."""
        schema, files = unpacked_schema(self._source.schema), self._config.files
        seen = files.schema_after(schema) if files else schema
        features = () if self._config.transform else self._fitted.values()
        categories = {name for one in features if isinstance(one, FittedCategorical) for name in one.columns}
        texts = find_null_texts(self._source, categories)
        fields = map(pa.field, seen.names, seen.types)
        return pa.schema(
            with_null_texts(one, texts[one.name]) if one.name in texts else one for one in fields
        )

    def _encode_features(self) -> pa.Schema:
        work, features = self._work, self._config.features
        rows = FeatureRows(work)
        fitter = FeatureFitter(features, rows.with_files)
        check_fittable(self._source.rows, fitter)
        self._fitted, uses = fit(work, rows, fitter)
        drop_outdated(work, rows, uses)
        stored = encode(work, rows, self._fitted, survey := Survey(features, rows.with_files))
        times = self._details["times"] = time_kinds(rows.columns)
        self._details[PROFILE_KEY] = self._profile(survey, uses, times)
        self._details["spreads"] = total_spreads([one.spreads for one in self.outputs])
        return stored

    def _profile(
        self, survey: Survey, uses: Mapping[UnitOutput, EncodingUse], times: Iterable[str]
    ) -> Profile:
        parts = [
            PartProfile(
                key=one.unit.key,
                rows=sum(one.rows.values()),
                sources=one.unit.partitions,
                columns={
                    name: found | uses[one].figures.get(name, {}) for name, found in one.figures.items()
                },
            )
            for one in self.outputs
        ]
        distinct: dict[str, int] = {}
        for fitted in self._fitted.values():
            if not isinstance(fitted, FittedText):
                distinct = dict(zip(fitted.columns, map(len, fitted.values_by_id()), strict=False)) | distinct
        kinds = survey.kinds | {column: "time" for column in times if column in survey.kinds}
        return Profile(version=PROFILE_VERSION, parts=parts, kinds=kinds, distinct=distinct)
