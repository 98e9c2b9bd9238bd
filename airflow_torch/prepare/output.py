"""Makes parts of the shards that tasks wrote, gives all of them one schema, and commits them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from typing import Any

import pyarrow as pa

from airflow_torch.datasets.commit import PendingDataset
from airflow_torch.datasets.dataset import Dataset
from airflow_torch.datasets.manifest import Shard, schema_as_text, schema_from_text
from airflow_torch.datasets.parts import Part, find_parts, record_part
from airflow_torch.prepare.bad_rows import BadRow
from airflow_torch.prepare.chunks import Chunk
from airflow_torch.prepare.narrowing import narrow_schema
from airflow_torch.prepare.spread import Spread
from airflow_torch.prepare.tasks import Mapper, RewriteTask, ShardWriter, WrittenShard
from airflow_torch.prepare.transform import common_schema
from airflow_torch.prepare.units import Unit
from airflow_torch.storage.hashing import digest
from airflow_torch.storage.location import Location

# So much is rewritten in the task's own process, while the workers go on with the next units.
_REWRITTEN_HERE_BYTES = 64 << 20
_SCHEMAS = ("produced", "seen", "narrowest")


@dataclass(eq=False)
class UnitOutput:
    """What is known of a unit's output. The fields from `rows` on are stored with its part."""

    unit: Unit
    part: Part | None = None
    shards: list[WrittenShard] = field(default_factory=list)
    is_built: bool = False  # whether this try has worked on its rows
    statistics: bytes | None = None  # see `PartStatistics`

    rows: dict[str, int] = field(default_factory=dict)  # by split, as the features read them
    produced: pa.Schema | None = None  # what the transform returned, if it returned a row
    seen: pa.Schema | None = None  # what the features read
    narrowest: pa.Schema | None = None  # what its own shards would need
    digests: dict[str, str] = field(default_factory=dict)  # see `EncodingUse`
    figures: dict[str, dict[str, float]] = field(default_factory=dict)  # see `Survey`
    spreads: dict[str, Spread] = field(default_factory=dict)
    bad_rows: list[BadRow] = field(default_factory=list)  # numbered within the unit

    def adopt(self, part: Part) -> None:
        """Take a stored part for its output."""
        self.part, details = part, part.details
        self.shards = [
            WrittenShard(split, shard, part.schema, part.schema, part.folder)
            for split, some in part.splits.items()
            for shard in some
        ]
        self.statistics = part.attachment.read() if part.attachment else None
        self.rows, self.digests, self.figures = details["rows"], details["digests"], details["figures"]
        self.spreads = {column: Spread(*one) for column, one in details.get("spreads", {}).items()}
        self.bad_rows = [BadRow(*row) for row in details["bad_rows"]]
        self.produced, self.seen, self.narrowest = (_schema(details[name]) for name in _SCHEMAS)

    def has_types_of(self, part: Part) -> bool:
        return self.seen == _schema(part.details["seen"])

    def details(self) -> dict[str, Any]:
        schemas = {name: getattr(self, name) for name in _SCHEMAS}
        return {
            **{name: getattr(self, name) for name in ("rows", "digests", "figures", "spreads", "bad_rows")},
            **{name: None if one is None else schema_as_text(one) for name, one in schemas.items()},
        }


class Output:
    """:param family: of the parts; with None nothing is shared, and the shards lie in the dataset's folder"""

    def __init__(
        self,
        attempt: PendingDataset,
        family: str | None,
        writer: ShardWriter,
        mapper: Mapper,
        *,
        may_reuse: bool,
    ) -> None:
        self._may_reuse = may_reuse
        self._attempt = attempt
        self._family = family
        self._writer = writer
        self._mapper = mapper

    def find(self, outputs: Sequence[UnitOutput], accept: Callable[[UnitOutput, Part], bool]) -> None:
        """Give each the newest stored part of its unit that `accept` passes, if there is one."""
        if not (self._may_reuse and self._family and outputs):
            return
        by_key = {key: one for one in outputs for key in (one.unit.key, _retyped_key(one.unit))}
        workspace = self._attempt.workspace
        found = find_parts(workspace, self._family, by_key, lambda part: accept(by_key[part.key], part))
        for part in sorted(found.values(), key=lambda part: part.folder.name.removeprefix(part.key)):
            by_key[part.key].adopt(part)

    def find_alike(self, outputs: Sequence[UnitOutput], schema: pa.Schema | None = None) -> None:
        """Parts that are encoded as these are to be. Another model may have asked for them before."""

        def is_alike(output: UnitOutput, part: Part) -> bool:
            is_encoded = part.details["digests"] == output.digests and output.has_types_of(part)
            return is_encoded and (schema is None or part.schema.equals(schema, check_metadata=True))

        self.find(outputs, is_alike)

    def folder(self, unit: Unit) -> Location:
        return self._folder(unit.key)

    def finish(self, output: UnitOutput, schema: pa.Schema) -> None:
        """Store a unit's shards as a part at once, unless that takes long. `schema` is the best known yet."""
        if self._family is None:
            return
        if sum(one.shard.size for one in output.shards if _differs(one, schema)) <= _REWRITTEN_HERE_BYTES:
            self._rewrite([output], schema, lambda task, chunks: map(task, chunks))
            self._record(output, schema, self.folder(output.unit))

    def unify(self, outputs: Sequence[UnitOutput], schema: pa.Schema, explain: Callable[[str], None]) -> None:
        """Give every unit this schema, and a part."""

        def odd_ones() -> list[UnitOutput]:
            return [one for one in outputs if one.part and any(_differs(w, schema) for w in one.shards)]

        self.find_alike([one for one in odd_ones() if not one.is_built], schema)
        odd = odd_ones()  # a part never changes, so these are copied
        if reused := sum(not one.is_built for one in odd):
            explain(f"A column needs another type now, so {reused} stored parts are copied into it.")
        waiting = [one for one in outputs if one.part is None]
        self._rewrite([*waiting, *odd], schema, self._mapper)
        for one in [*waiting, *odd] if self._family else ():
            one.is_built = True
            self._record(one, schema, self._destination(one))

    def commit(
        self, outputs: Sequence[UnitOutput], schema: pa.Schema, splits: Iterable[str], **rest: Any
    ) -> Dataset:
        if self._family:
            parts = [one.part for one in outputs if one.part]
            return self._attempt.commit_parts("arrow", schema, splits, parts, **rest)
        shards = _by_split(chain.from_iterable(one.shards for one in outputs))
        return self._attempt.commit("arrow", schema, {split: shards[split] for split in splits}, **rest)

    def _folder(self, key: str) -> Location:
        return self._attempt.part_folder(self._family, key) if self._family else self._attempt.folder

    def _destination(self, output: UnitOutput) -> Location:
        return self._folder(_retyped_key(output.unit) if output.part else output.unit.key)

    def _rewrite(self, outputs: Sequence[UnitOutput], schema: pa.Schema, mapper: Mapper) -> None:
        chunks = {
            (unit, number): Chunk.of_shard(one.split, number, one.reader(), self._destination(output))
            for unit, output in enumerate(outputs)
            for number, one in enumerate(output.shards)
            if _differs(one, schema)
        }
        results = mapper(RewriteTask(schema, self._writer), list(chunks.values())) if chunks else []
        rewritten = dict(zip(chunks, results, strict=True))
        for unit, output in enumerate(outputs):
            each = (rewritten.get((unit, number), [one]) for number, one in enumerate(output.shards))
            output.shards = list(chain.from_iterable(each))

    def _record(self, output: UnitOutput, schema: pa.Schema, folder: Location) -> None:
        splits, details = _by_split(output.shards), output.details()
        output.part = record_part(
            folder, schema, splits, sources=output.unit.sources, details=details, attachment=output.statistics
        )


class StoredSchema:
    """The schema that holds all the units which it has been shown.

    :param packed: the schema before narrowing, from that of a transform's results where there is one
    """

    def __init__(self, packed: Callable[[Any], pa.Schema], writer: ShardWriter) -> None:
        self._packed = packed
        self._narrows = writer.narrows
        self._produced: list[pa.Schema] = []
        self._narrowest: list[pa.Schema] = []

    def own(self, output: UnitOutput) -> pa.Schema:
        return self._holding(output.produced, [one.schema for one in output.shards])

    def add(self, outputs: Iterable[UnitOutput]) -> None:
        for output in outputs:
            if output.narrowest is not None and output.narrowest not in self._narrowest:
                self._narrowest.append(output.narrowest)
            if output.produced is not None:
                self._produced = [reduce(common_schema, [*self._produced, output.produced])]

    def common(self) -> pa.Schema:
        if not self._narrowest:
            return pa.schema([])
        return self._holding(next(iter(self._produced), None), self._narrowest)

    def _holding(self, produced: pa.Schema | None, narrowed: list[pa.Schema]) -> pa.Schema:
        packed = self._packed(produced)
        return narrow_schema(packed, narrowed) if self._narrows else packed


def _retyped_key(unit: Unit) -> str:
    """A try has one folder for each key, and may store a unit twice."""
    return digest([unit.key, "retyped"])


def _schema(text: str | None) -> pa.Schema | None:
    return None if text is None else schema_from_text(text)


def _differs(written: WrittenShard, schema: pa.Schema) -> bool:
    return not written.schema.equals(schema, check_metadata=True)


def _by_split(written: Iterable[WrittenShard]) -> dict[str, list[Shard]]:
    splits: dict[str, list[Shard]] = {}
    for one in written:
        splits.setdefault(one.split, []).append(one.shard)
    return splits
