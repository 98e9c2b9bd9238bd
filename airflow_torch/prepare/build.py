"""The steps of prepare: transform, fit on `train`, encode, commit. Each skips the units that are stored.

The fit is always that of all rows, since it merges the statistics of the stored parts with those of the new
ones. A stored part then stands if the fitted features would encode its rows as they did.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import reduce
from itertools import groupby, islice
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.columns.fields import select_schema
from airflow_torch.datasets.columns.missing import with_null_texts
from airflow_torch.datasets.columns.packing import unpacked_schema
from airflow_torch.datasets.commit import PendingDataset
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import schema_as_text
from airflow_torch.datasets.reader import ShardReader
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.prepare.bad_rows import (
    BadRow,
    check_bad_rows,
    check_splits_left,
    path_columns,
    record_bad_rows,
)
from airflow_torch.prepare.chunks import Chunk, plan_chunks
from airflow_torch.prepare.config import PrepareConfig
from airflow_torch.prepare.encoding.apply import apply_features
from airflow_torch.prepare.encoding.coercion import time_kinds
from airflow_torch.prepare.encoding.fitted import Fitted, dump_features
from airflow_torch.prepare.encoding.fitting import FeatureFitter
from airflow_torch.prepare.encoding.kinds.categorical import FittedCategorical
from airflow_torch.prepare.encoding.kinds.text import FittedText
from airflow_torch.prepare.encoding.part_statistics import Encoding, EncodingUse, PartStatistics
from airflow_torch.prepare.null_texts import find_null_texts
from airflow_torch.prepare.output import Output, StoredSchema, UnitOutput
from airflow_torch.prepare.profile import (
    PROFILE_KEY,
    PROFILE_VERSION,
    PartProfile,
    Profile,
    Survey,
    total_spreads,
)
from airflow_torch.prepare.tasks import (
    ChunkTask,
    EncodeTask,
    FitTask,
    Mapper,
    ShardWriter,
    TransformTask,
    WrittenShard,
    columns_of,
    pack_outputs,
)
from airflow_torch.prepare.text_packing import TokenizeTask, pack_text
from airflow_torch.prepare.transform import STORED_TRANSFORM_KEY, common_schema
from airflow_torch.prepare.units import Unit

log = logging.getLogger(__name__)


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
        self._source = source
        self._config = config
        self._mapper = mapper
        self._explain = explain
        # Before it runs, which may fill its globals with a cache or a client.
        self._stored_transform = config.stored_transform()
        self._writer = ShardWriter(attempt.folder, config.compression)
        self._store = Output(attempt, family, self._writer, mapper, may_reuse=may_reuse)
        self.outputs = list(map(UnitOutput, units))
        self._store.find(self.outputs, lambda *_: True)
        # Of the rows that the features read. A transform has fetched the files already.
        self._schema = unpacked_schema(source.schema)
        self._files = None if config.transform else config.files
        self._transformed: dict[UnitOutput, list[WrittenShard]] = {}
        self._fitted: dict[str, Fitted] = {}
        self._details: dict[str, Any] = {}
        if family and may_reuse and len(units) > 1 and not any(one.part for one in self.outputs):
            explain(
                "Building in full: no part of the input has been prepared with these features, this "
                "transform and these column types."
            )

    def run(self) -> Profile | None:
        """Store every unit. Only a dataset with features has a profile."""
        self._stored_schema = self._encode_features() if self._config.features else self._store_transformed()
        self._store.unify(self.outputs, self._stored_schema, self._explain)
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
            **record_bad_rows(self._bad_rows(), self._writer.folder),
            **{
                key: found
                for key, found in self._source.manifest.details.items()
                if key in ("source", "tables")
            },
        }
        features = dump_features(self._fitted)
        return self._store.commit(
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

    def _store_transformed(self) -> pa.Schema:
        schema = StoredSchema(lambda produced: pack_outputs(_empty_batch(produced)).schema, self._writer)
        schema.add(one for one in self.outputs if one.part)
        for output, written in self._transform(self._unstored()):
            self._finish(output, written, schema)
        self._details["times"] = time_kinds(self._transformed_schema())
        return schema.common()

    def _encode_features(self) -> pa.Schema:
        config, files = self._config, self._files
        if config.transform:
            self._transformed.update(self._transform(self._unstored()))
            self._schema = self._transformed_schema()
            self._drop_retyped()
        seen = files.schema_after(self._schema) if files else self._schema
        fitter = FeatureFitter(config.features, seen)
        check_fittable(self._source.rows, fitter)
        self._fitted, uses = self._fit(fitter)
        self._drop_outdated(uses)
        survey, columns = Survey(config.features, seen), select_schema(seen, columns_of(config.features))
        stored = self._encode(survey, apply_features(self._fitted, _empty_batch(columns)).schema)
        times = self._details["times"] = time_kinds(columns)
        self._details[PROFILE_KEY] = self._profile(survey, uses, times)
        self._details["spreads"] = total_spreads([one.spreads for one in self.outputs])
        return stored

    def _transform(self, outputs: list[UnitOutput]) -> Iterator[tuple[UnitOutput, list[WrittenShard]]]:
        """Its results are stored even when features follow: it may be slow or random."""
        config = self._config
        if not (outputs and config.transform):
            return
        rows = sum(one.unit.rows for one in outputs)
        log.info("Applying %s to %s rows.", config.transform.name, f"{rows:,}")
        schema = unpacked_schema(self._source.schema)
        task = TransformTask(schema, config.transform, config.features, self._writer, files=config.files)
        chunks = plan_chunks(*(one.unit.splits for one in outputs), has_files=bool(config.files))
        if not config.features:
            self._place(chunks, outputs)
        for output, results in self._by_unit(task, chunks, outputs):
            written = [shard for _, shards in results for shard in shards]
            output.rows = _rows_by_split(written)
            output.produced = reduce(common_schema, (one.unpacked for one in written)) if written else None
            yield output, written

    def _transformed_schema(self) -> pa.Schema:
        for split, rows in self._source.rows.items():
            if not any(one.rows.get(split) for one in self.outputs):
                raise DataError(
                    f"The transform left split {split!r} empty: it returned none of its {rows:,} rows. "
                    "Loosen its filter, or leave that split out."
                )
        return reduce(common_schema, (one.produced for one in self.outputs if one.produced is not None))

    def _drop_retyped(self) -> None:
        """Keep the parts whose features read the types that the transform's results have now."""
        retyped = [one for one in self.outputs if one.part and one.seen != self._schema]
        for output in retyped:
            output.part, output.seen = None, self._schema
        self._store.find(retyped, UnitOutput.has_types_of)
        if count := sum(one.part is None for one in retyped):
            self._explain(f"The transform's types have changed, so {count} parts are built again.")

    def _readers(self, outputs: list[UnitOutput]) -> list[dict[str, list[ShardReader]]]:
        """Of the rows that the features read."""
        if not self._config.transform:
            return [one.unit.splits for one in outputs]
        self._transformed.update(self._transform([one for one in outputs if one not in self._transformed]))
        return [
            {split: [w.reader() for w in self._transformed[one] if w.split == split] for split in one.rows}
            for one in outputs
        ]

    def _fit(self, fitter: FeatureFitter) -> tuple[dict[str, Fitted], dict[UnitOutput, EncodingUse]]:
        empty = fitter.copy_for_task()
        self._gather_statistics(empty)

        def statistics(output: UnitOutput) -> PartStatistics:
            """Unpacked when needed, since the counts of all units may not fit into memory."""
            assert output.statistics is not None
            return PartStatistics.from_bytes(output.statistics, empty)

        fitter.merge(statistics(one).train for one in self.outputs)
        fitter.start_recount()
        if fitter.columns:
            log.info("Counting again in all of 'train', as %s have too many values.", fitter.columns)
            trains = ({"train": splits.get("train", [])} for splits in self._readers(self.outputs))
            fitter.merge(self._mapper(self._fit_task(fitter), plan_chunks(*trains)))
        fitted = fitter.fit(self._config.earlier)
        encoding = Encoding(fitted, self._config.earlier)
        return fitted, {one: encoding.use_by(statistics(one)) for one in self.outputs}

    def _gather_statistics(self, empty: FeatureFitter) -> None:
        outputs, chunks = self._unstored(), []
        if outputs and empty.columns:
            log.info("Fitting on %d columns of 'train'.", len(empty.columns))
            has_ids = bool(empty.counts())
            chunks = [c for c in plan_chunks(*self._readers(outputs)) if c.split == "train" or has_ids]
        for output, results in self._by_unit(self._fit_task(empty), chunks, outputs):
            gathered = PartStatistics.empty(empty)
            for chunk, counted in results:
                (gathered.train if chunk.split == "train" else gathered.held_out).merge([counted])
            output.statistics = gathered.to_bytes()

    def _fit_task(self, fitter: FeatureFitter) -> FitTask:
        schema = select_schema(self._schema, fitter.columns)
        return FitTask(schema, fitter.copy_for_task(), self._writer.folder / "counts")

    def _drop_outdated(self, uses: Mapping[UnitOutput, EncodingUse]) -> None:
        """Keep the parts whose rows would be encoded as they were."""
        changed: dict[str, None] = {}
        outdated = [one for one in self.outputs if one.part and one.digests != uses[one].digests]
        for output in outdated:
            changed |= dict.fromkeys(n for n, now in uses[output].digests.items() if output.digests[n] != now)
            output.part = None
        for output, use in uses.items():
            output.digests, output.seen = use.digests, self._schema
        self._store.find_alike(outdated)
        if count := sum(one.part is None for one in outdated):
            cure = "" if self._config.earlier else " fitted_from would hold them still."
            self._explain(
                f"{count} of {len(self.outputs)} parts are encoded again, as the scales or ids of "
                f"{list(changed)} have changed for their rows.{cure}"
            )

    def _encode(self, survey: Survey, packed: pa.Schema) -> pa.Schema:
        config, files, outputs = self._config, self._files, self._unstored()
        paths = path_columns(config.features, self._schema, files)
        read = [files.columns.get(c, c) if files else c for c in columns_of(config.features)]
        selected = select_schema(self._schema, list(dict.fromkeys([*read, *paths.values()])))
        readers = self._readers(outputs)
        for output, splits in zip(outputs, readers, strict=True):
            output.rows = {split: sum(one.shard.rows for one in some) for split, some in splits.items()}
            output.bad_rows = []
        chunks = plan_chunks(*readers, has_files=bool(files))
        if outputs:
            log.info("Encoding %s.", ", ".join(self._fitted))
        name, text = next(iter(self._fitted.items()))
        if isinstance(text, FittedText) and text.pack:
            tokenize = TokenizeTask(selected, name, text.unpacked(), self._writer, survey)
            return self._pack(tokenize, text.pack, chunks)
        schema, first_rows = StoredSchema(lambda _: packed, self._writer), self._first_rows()
        schema.add(one for one in self.outputs if one.part)
        self._place(chunks, outputs)
        for chunk in chunks:
            chunk.first_row += first_rows[outputs[chunk.unit]][chunk.split]
        task = EncodeTask(
            selected, self._fitted, self._writer, paths, config.max_bad_rows, survey, files=files
        )
        bad_rows = self._bad_rows()
        check_bad_rows(bad_rows, config.max_bad_rows)
        for output, results in self._by_unit(task, chunks, outputs):
            written, surveys = [], []
            for _, (shards, bad, surveyed) in results:
                written += shards
                surveys.append(surveyed)
                bad_rows += bad
                check_bad_rows(bad_rows, config.max_bad_rows)
                output.bad_rows += [one._replace(row=one.row - first_rows[output][one.split]) for one in bad]
            whole = survey.merged(surveys)
            output.figures, output.spreads = whole.figures(), whole.spreads
            self._finish(output, written, schema)
        check_splits_left({shard.split for one in self.outputs for shard in one.shards}, bad_rows)
        return schema.common()

    def _pack(self, task: TokenizeTask, size: int, chunks: list[Chunk]) -> pa.Schema:
        """Packed rows belong to no one unit, so the first holds them all."""
        written, surveys = pack_text(task, size, chunks, self._mapper)
        for unit, output in enumerate(self.outputs):
            own = (found for chunk, found in zip(chunks, surveys, strict=True) if chunk.unit == unit)
            output.figures, output.is_built = task.survey.merged(own).figures(), True
        self.outputs[0].shards = written
        return written[0].schema

    def _finish(self, output: UnitOutput, written: list[WrittenShard], schema: StoredSchema) -> None:
        output.shards = written
        output.narrowest = schema.own(output) if written else None
        schema.add([output])
        self._store.finish(output, schema.common())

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

    def _unstored(self) -> list[UnitOutput]:
        return [one for one in self.outputs if one.part is None]

    def _place(self, chunks: list[Chunk], outputs: list[UnitOutput]) -> None:
        for chunk in chunks:
            chunk.folder = self._store.folder(outputs[chunk.unit].unit)

    def _by_unit(
        self, task: ChunkTask, chunks: list[Chunk], outputs: list[UnitOutput]
    ) -> Iterator[tuple[UnitOutput, Iterator[tuple[Chunk, Any]]]]:
        """Each unit with the results of its chunks, which must all be taken before the next unit's."""
        results = zip(chunks, self._mapper(task, chunks) if chunks else (), strict=True)
        counts = Counter(chunk.unit for chunk in chunks)
        for unit, output in enumerate(outputs):
            output.is_built = True
            yield output, islice(results, counts[unit])
        next(results, None)  # which lets the mapper end

    def _first_rows(self) -> dict[UnitOutput, Counter[str]]:
        """Where each unit begins in each split."""
        firsts, before = {}, Counter[str]()
        for output in self.outputs:
            firsts[output], before = before, before + Counter(output.rows)
        return firsts

    def _bad_rows(self) -> list[BadRow]:
        """Numbered within their splits."""
        firsts, splits = self._first_rows(), list(self._source.rows)
        rows = [bad._replace(row=bad.row + firsts[one][bad.split]) for one in firsts for bad in one.bad_rows]
        return sorted(rows, key=lambda bad: splits.index(bad.split))


def check_fittable(splits: Mapping[str, Any], fitter: FeatureFitter) -> None:
    if fitter.columns and "train" not in splits:
        raise ConfigurationError(
            f"Features are fitted on the split 'train', and the dataset has only {list(splits)}. "
            "Name one split 'train'."
        )


def _rows_by_split(written: Iterable[WrittenShard]) -> dict[str, int]:
    return {split: sum(w.shard.rows for w in some) for split, some in groupby(written, lambda w: w.split)}


def _empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, field.type) for field in schema], names=schema.names)
