"""Any Spark source in; a split, shuffled and evenly sharded dataset out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from airflow_torch.errors import ConfigurationError
from airflow_torch.operators.source import SourceOperator
from airflow_torch.settings.validation import Arguments, ColumnNames, Size

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from airflow_torch.datasets.commit import PendingDataset
    from airflow_torch.datasets.dataset import Dataset
    from airflow_torch.hooks.spark_torch import SparkTorchHook
    from airflow_torch.spark.repartition.config import RepartitionConfig
    from airflow_torch.spark.repartition.job import PartsJob, WholeJob
    from airflow_torch.spark.repartition.parts import PartStore
    from airflow_torch.spark.settings import SparkSettings
    from airflow_torch.spark.sources.written import WrittenShards
    from airflow_torch.storage.location import Location

_MIN_SHARD_BYTES = 1000


class RepartitionArguments(Arguments):
    key: ColumnNames = ()
    stratify: ColumnNames = ()
    seed: int = Field(ge=-(2**63), le=2**63 - 1)
    shuffle: bool
    shard_size: Size | None = None
    num_shards: int | None = Field(None, ge=1, le=100_000)

    @model_validator(mode="after")
    def _check_shard_size(self) -> Self:
        if (size := self.shard_size) and self.num_shards:
            raise ConfigurationError("Pass shard_size or num_shards, not both.")
        if size and size < _MIN_SHARD_BYTES:
            raise ConfigurationError(
                f'shard_size must be at least {_MIN_SHARD_BYTES} bytes, not {size}. Add a unit: "64MiB".'
            )
        return self


class RepartitionOperator(SourceOperator):
    """Reads a source with Spark, and writes it as Parquet shards: refined, split and shuffled.

    `source` may also be `{split: source}`. When its files change, only the new ones are built.

    :param splits: `{name: fraction}` or `{name: SQL predicate}`; by default all rows are in "train"
    :param key: a column, or several, whose value is never in two splits
    :param stratify: a column of classes, or several; each class is divided by the fractions in `splits`,
        and with `window` in each partition
    :param seed: decides the splits and the order
    :param shuffle: with False, rows keep the order of the source
    :param shard_size: the stored size of a full shard, in bytes or like "64MiB"
    :param num_shards: the number of shards in each split, instead of `shard_size`
    """

    template_fields: Sequence[str] = (
        *SourceOperator.template_fields,
        "splits",
        *RepartitionArguments.model_fields,
    )
    ui_color = "#fde0c5"
    _parts: PartStore | None = None  # None where nothing may be stored for reuse

    def __init__(
        self,
        *,
        splits: Mapping[str, float | str] | None = None,
        key: str | Sequence[str] | None = None,
        stratify: str | Sequence[str] | None = None,
        seed: int | str = 0,
        shuffle: bool | str = True,
        shard_size: int | str | None = None,
        num_shards: int | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.splits = splits
        self.key = key
        self.stratify = stratify
        self.seed = seed
        self.shuffle = shuffle
        self.shard_size = shard_size
        self.num_shards = num_shards

    def _build_dataset(
        self,
        hook: SparkTorchHook,
        config: RepartitionConfig,
        workspace: Location,
        key: str | None,
        reuse: bool,
    ) -> tuple[Dataset, int]:
        from airflow_torch.datasets.commit import begin_dataset
        from airflow_torch.spark.repartition.parts import PartStore
        from airflow_torch.spark.repartition.without_spark import find_small_addition

        family = key and config.family(hook.settings())
        self._parts = PartStore(workspace, family, reuse) if family else None
        if not (addition := self._parts and find_small_addition(config, hook.settings(), self._parts)):
            return super()._build_dataset(hook, config, workspace, key, reuse)
        self._report.begin_stage("Writing")
        with begin_dataset(workspace, key) as attempt:
            written = addition.write(attempt)
            self._check_stop()
            return written.commit(attempt), written.rows_built

    def _write(self, job: WholeJob | PartsJob, attempt: PendingDataset) -> WrittenShards:
        return job.write(attempt)

    @contextmanager
    def _open_job(
        self, session: SparkSession, config: RepartitionConfig, settings: SparkSettings, workspace: Location
    ) -> Iterator[WholeJob | PartsJob]:
        from airflow_torch.spark.nodes import check_nodes
        from airflow_torch.spark.repartition.job import repartition_job

        check_nodes(session, workspace, config.source.remote_folders[:1])
        self._report.begin_stage("Reading the source")
        with repartition_job(session, config, self._parts, user_conf_keys=settings.conf) as job:
            self._report.begin_stage("Shuffling and writing" if config.shuffle else "Writing")
            yield job

    def _config(self) -> RepartitionConfig:
        from airflow_torch.hooks.sources import has_splits
        from airflow_torch.spark.repartition.config import RepartitionConfig, parse_splits

        arguments = RepartitionArguments.from_operator(self)
        splits = parse_splits(self.splits, self.source if has_splits(self.source) else None)
        if arguments.stratify and len(splits.fractions) < 2:
            raise ConfigurationError(
                "stratify divides each class by fractions. Pass splits such as {'train': 0.9, 'valid': 0.1} "
                "with a single source, or leave stratify out."
            )
        if arguments.key and {*map(str.lower, arguments.key)} <= {*map(str.lower, arguments.stratify)}:
            raise ConfigurationError(
                f"key keeps each value of {arguments.key[0]!r} in one split, and stratify spreads it over "
                "all. Leave one of them out."
            )
        if arguments.key and arguments.stratify and self.window:
            raise ConfigurationError(
                "With key, stratify deals the keys of the whole window, so as that moves, keys would change "
                "their split. Leave stratify out."
            )
        # The source comes last, so that a wrong argument is reported before a slow listing.
        return RepartitionConfig(splits=splits, **dict(arguments), **self._source_fields())
