"""The Loader: batches of tensors, each row once an epoch, from a position that can be saved."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from time import perf_counter
from typing import Any, Never, Self

import torch
from torch.utils.data import IterableDataset, get_worker_info

from airflow_torch.datasets.manifest import Manifest
from airflow_torch.errors import ConfigurationError, DataError
from airflow_torch.loading import arguments, forks, guards
from airflow_torch.loading.batch_work import BatchWork
from airflow_torch.loading.dataloader_workers import State, WorkerCoordinator
from airflow_torch.loading.devices import Batch, gatherer_for
from airflow_torch.loading.named_datasets import common_schema, dataset_with_features, open_datasets
from airflow_torch.loading.plan import (
    EpochPlan,
    Sampling,
    new_plan,
    plan_for_new_epoch,
    plan_for_world_size,
    version_1_plan,
)
from airflow_torch.loading.prefetcher import BatchPrefetcher
from airflow_torch.loading.protocol import BatchInfo, active_listener
from airflow_torch.loading.rank_plan import RankPlan
from airflow_torch.loading.sampling import as_shares, check_sampling
from airflow_torch.loading.split_blocks import SplitBlocks
from airflow_torch.loading.state import read_state, write_state
from airflow_torch.loading.token_count import TokenCounter
from airflow_torch.loading.windows import WindowMemory, Windows
from airflow_torch.prepare.encoding.fitted import Fitted, load_features
from airflow_torch.settings.arguments import as_bool, as_int

log = logging.getLogger(__name__)

forks.keep_garbage_from_children()


@dataclass
class _Position:
    """A place in an epoch, and the state of the one loop that goes on from it."""

    plan: EpochPlan
    epoch: int
    step: int = 0
    restored: bool = False  # by load_state_dict or set_epoch, with no batch taken since
    has_iterator: bool = False
    has_begun: bool = False
    is_closed: bool = False
    asked_past_end: bool = False
    superseded: bool = False
    evaluating: bool = False
    turns: int = 1  # a DataLoader's worker hands out one batch in so many
    turn: int = 0
    prefetcher: BatchPrefetcher | None = None

    @property
    def is_exhausted(self) -> bool:
        """Whether its loop took every batch without asking for more, as islice and zip do."""
        return self.step == self.plan.steps and not (self.restored or self.asked_past_end)

    def close(self) -> None:
        prefetcher, self.prefetcher, self.is_closed = self.prefetcher, None, True
        if prefetcher:
            prefetcher.close(finished=self.step == self.plan.steps)


class Loader(IterableDataset[Batch]):
    """Iterate over it for an epoch of batches, each a dict of tensors. All ranks take equally many steps.

    Text and binary columns come as lists. `len(loader)` is the number of batches in an epoch.

    :param dataset: an operator's result, its `uri`, or a file, folder or glob of plain Parquet; or several
        of those in a dict by name, which without `mix` are read as one
    :param split: the split to read; plain Parquet has only `train`
    :param batch_size: rows in a batch on each rank
    :param global_batch_size: rows in a step on all ranks together, which need not divide by their number;
        pass this or `batch_size`
    :param shuffle: whether each epoch has an order of its own; if not, a rank reads one range, in order
    :param seed: decides the order; the same on every rank
    :param prefetch: batches to read ahead in threads, rounded up to whole windows; 0 for no thread,
        and no fetching ahead from a remote store
    :param rank: by default torch.distributed's, else `RANK`, else 0
    :param world_size: by default torch.distributed's, else `WORLD_SIZE`, else 1
    :param columns: the columns to hand out; by default all. The choice does not change the order of rows
    :param storage_options: passed to fsspec; for the task's own dataset, by default the task's
    :param device: where the tensors go; by default the CPU. On CUDA, only the current stream waits for the
        copy; on another, call `wait_stream` and `record_stream`
    :param bucket_by: a list column; a batch then gets rows of similar length in it, and needs less padding.
        It needs `shuffle`
    :param drop_last: whether to hand out only full batches. The rows that fill none are the last ones, or
        when shuffling others in each epoch. `run.evaluate` still sees every row
    :param mix: each named dataset's share of every global batch, as in `{"reviews": 0.7, "faq": 0.3}`. An
        epoch has as many rows as they have together, and each dataset goes on where it was
    :param balance: a `Label`, or a column of text or whole numbers, whose classes all come equally often.
        An epoch has as many rows as the split. The column is read once at the start
    :param weights: as `balance`, but a row comes as often as this column says, relative to the others
    :param transform: a function from a batch on the CPU to a batch, run ahead of the loop. Python's, numpy's
        and torch's global generators are seeded for each batch, by the seed, the epoch and its position
    :param workers: the threads that decode pictures, or with `transform` the processes; by default one for
        each of the rank's cores, up to 16 threads or 8 processes. With 0, the loop's thread does the work
    :param augment: whether each `features.Image` gets a random resized crop and flip, in place of its centre.
        `run.evaluate` always gets the centre
    """

    batch_sampler = None  # Lightning expects it beside `sampler`

    def __init__(
        self,
        dataset: Any,
        split: str = "train",
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        prefetch: int = 8,
        rank: int | None = None,
        world_size: int | None = None,
        columns: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        device: torch.device | str | None = None,
        bucket_by: str | None = None,
        drop_last: bool = False,
        mix: Mapping[str, float] | None = None,
        balance: str | None = None,
        weights: str | None = None,
        transform: Callable[[Batch], Any] | None = None,
        workers: int | None = None,
        augment: bool = False,
        **kwargs: Never,
    ) -> None:
        arguments.refuse_dataloader_arguments(kwargs)
        self._rank, self._world_size = arguments.rank_and_world_size(rank, world_size)
        self._world_size_defaulted = world_size is None and self._world_size == 1
        # One that a worker makes, with a rank of its choice, is that worker's share already.
        self._divides_among_workers = rank is None or get_worker_info() is None
        size = arguments.resolve_global_batch_size(batch_size, global_batch_size, self._world_size)
        shuffle, seed = as_bool("shuffle", shuffle), as_int("seed", seed)
        self._prefetch = as_int("prefetch", prefetch, minimum=0)
        self._device = torch.device("cpu" if device is None else device)
        datasets = open_datasets(dataset, storage_options)
        columns = [columns] if isinstance(columns, str) else columns
        schema = common_schema(datasets, None if columns is None else [*columns, balance, weights])
        self._dataset = dataset_with_features(datasets, schema)
        self._identity = {
            "dataset": "+".join(one.manifest.fingerprint for one in datasets.values()),
            "split": split,
        }
        self._fields = arguments.select_fields(schema, columns)
        self._casts = arguments.dtype_casts(self._fields)
        self._tokens = TokenCounter(self._fields, self.manifest.features)
        self.tokens_per_row: float = self._tokens.packed_per_row  # of text, in the latest batch
        self._work = BatchWork(self._fields, transform, workers, augment)
        sampling = Sampling(
            shuffle,
            arguments.bucket_column(bucket_by, self._fields, shuffle=shuffle),
            as_bool("drop_last", drop_last),
            balance,
            weights,
            as_shares(mix, [name for name in datasets if name], size),
        )
        self._split = SplitBlocks(list(datasets.values()), split, schema, check_sampling(sampling, schema))
        self._check_rows(size if sampling.drop_last else 1)
        plan = new_plan(self._split.layouts, size, self._world_size, sampling, seed)
        self._counts_as_version_1 = False
        self._version_1_epoch: int | None = None
        self._memory = WindowMemory()
        self._workers = WorkerCoordinator()
        self._current = _Position(plan, 0)

    def __len__(self) -> int:
        """The batches in an epoch."""
        return self._current.plan.steps

    def __iter__(self) -> Iterator[Batch]:
        """The rest of the epoch. Unshuffled, a new loop starts from the top unless a state was loaded."""
        guards.refuse_second_sharding(self._world_size)
        if self._world_size_defaulted:
            guards.refuse_late_group()
        if self._divides_among_workers and (worker := get_worker_info()):
            return self._as_worker(worker)
        if state := self._workers.state_after_workers():
            self._move_to(self._parse_state(state))
        self._workers.set_next_state(None)
        last = self._current
        if last.is_exhausted:
            self._move_to(self._start_of(last.epoch + 1))
        elif last.plan.sampling.shuffle or last.restored:
            self._move_to(_Position(last.plan, last.epoch, last.step, last.restored))
        else:
            self._move_to(self._start_of(last.epoch))
        self._current.has_iterator = True
        return self._iterate(self._current)

    def __getstate__(self) -> dict[str, Any]:
        """An open loop stays behind."""
        state = self._workers.state_after_workers()
        position = self._parse_state(state) if state else replace(self._current, prefetcher=None)
        return {**vars(self), "_current": position}

    @property
    def epoch(self) -> int:
        """The number of epochs that have been iterated to their end, or begun by a DataLoader's workers."""
        state = self._workers.state_after_workers()
        return state["epoch"] if state else self._current.epoch

    @property
    def sampler(self) -> Self:
        """The loader itself: this is where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Choose where the next loop begins, also for a DataLoader's workers. A plain loop needs no call.

        :param epoch: counted from 0
        :param step: the batches to leave out; by default none, or those before a state just loaded in it
        """
        guards.refuse_second_sharding(self._world_size)
        epoch = as_int("epoch", epoch, minimum=0)
        if self._counts_as_version_1 and self._version_1_epoch is None:
            self._version_1_epoch = epoch
        now, wanted = self._current, self._start_of(epoch)
        if (
            step is None
            and now.restored
            and now.epoch == wanted.epoch
            and not self._workers.state_after_workers()
        ):
            return
        wanted.step = as_int("step", step or 0, minimum=0, maximum=wanted.plan.steps)
        wanted.restored = wanted.step > 0
        if now.has_begun:
            self._move_to(wanted)
        else:  # Lightning names the epoch after it has made the iterator
            vars(now).update(vars(wanted))
        self._workers.set_next_state(self._state_of(wanted))

    @property
    def rows(self) -> int:
        """The rows in an epoch, on all ranks together."""
        return self._current.plan.rows(self._split.layout.rows)

    @property
    def dataset_uri(self) -> str:
        return self._dataset.uri

    @property
    def manifest(self) -> Manifest:
        """Of its dataset; of several, the one whose features hold for all."""
        return self._dataset.manifest

    @cached_property
    def features(self) -> dict[str, Fitted]:
        """What PrepareOperator fitted, by feature name."""
        return load_features(self.manifest.features)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches handed out so far. It is the same on every rank."""
        if self._workers.state_after_workers():
            raise ConfigurationError(
                "A DataLoader's workers read ahead, so this Loader cannot know which batches the loop has "
                "had. Save the loop's own count and resume with set_epoch(epoch, step), or use no workers."
            )
        return self._state_of(self._current)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position, with the saved seed and global batch size.

        The world size may differ, up to the global batch size.

        A state saved after an epoch's last batch gives one empty loop, so that end-of-epoch code runs once.

        :param state: what `state_dict` returned, on any rank
        """
        asked = self._current.plan
        self._move_to(replace(self._parse_state(state), restored=True))
        self._workers.set_next_state(self._state_of(self._current))
        saved = self._current.plan.schedule.global_batch_size, self._current.plan.seed
        if saved != (asked.schedule.global_batch_size, asked.seed):
            log.warning(
                "The loader keeps the global batch size (%d) and the seed (%d) of its saved state.", *saved
            )

    # For a framework's checkpoint, which may hold only a count of steps.

    @property
    def has_version_1_order(self) -> bool:
        return self._current.plan.has_version_1_order

    def resume_version_1_order(self) -> None:
        """The epoch that `set_epoch` names next has the order of rows that states of version 1 had."""
        self._counts_as_version_1 = True

    # The rest of `ResumableLoader`, which only a run calls.

    def is_in_epoch(self, epoch: int) -> bool:
        """False too if the loop was left early, as by `break` or in a `zip`."""
        return epoch == self.epoch and not self._current.is_closed

    def checkpoint_state(self) -> dict[str, Any]:
        """As `state_dict`, but the top of the next epoch if a loop took every batch and has been left."""
        now = self._current
        if now.is_closed and now.is_exhausted:
            return self._state_of(self._start_of(now.epoch + 1))
        return self.state_dict()

    def finish_resumed_epoch(self) -> None:
        """After a resume at an epoch's end, `zip` stops at its first loader and never asks the others."""
        now = self._current
        if now.restored and now.step == now.plan.steps and now.has_iterator and not now.has_begun:
            now.restored = False
            now.close()

    def all_batches(self) -> Iterator[Batch]:
        """Every row once, in stored order, leaving the position alone."""
        size = self._current.plan.schedule.global_batch_size
        plan = new_plan([self._split.layout], size, self._world_size, Sampling(shuffle=False), seed=0)
        return self._iterate(_Position(plan, self.epoch, evaluating=True))

    def _as_worker(self, worker: Any) -> Iterator[Batch]:
        """A DataLoader asks its workers in turn, so it gives the very batches that the loader alone would."""
        if self._device.type != "cpu":
            raise ConfigurationError(
                "A DataLoader's workers hand over tensors on the CPU. Leave out the Loader's device=, and "
                "move each batch in the loop."
            )
        guards.refuse_wrapper(self, worker)
        now = self._current
        own = now if now.restored else self._start_of(now.epoch + (now.step == now.plan.steps))
        start = self._workers.join(worker, self._state_of(own), self._state_after)
        position = replace(self._parse_state(start), turns=worker.num_workers, turn=worker.id)
        return islice(self._iterate(position), worker.id, None, worker.num_workers)

    def _state_after(self, state: State) -> State:
        plan = plan_for_new_epoch(self._parse_state(state).plan, self._split.layouts, self._world_size)
        return self._state_of(_Position(plan, state["epoch"] + 1))

    def _state_of(self, position: _Position) -> State:
        return write_state(position.plan, position.epoch, position.step, **self._identity)

    def _parse_state(self, state: Mapping[str, Any]) -> _Position:
        plan, epoch, step = read_state(state, asked=self._current.plan.sampling, **self._identity)
        return _Position(plan_for_world_size(plan, step, self._world_size), epoch, step)

    def _iterate(self, position: _Position) -> Iterator[Batch]:
        steps, position.has_begun = position.plan.steps, True
        with closing(position):
            while True:
                position.asked_past_end = position.step == steps
                if listener := active_listener():
                    listener.before_batch(self, at_end=position.asked_past_end)
                if position.superseded:
                    raise ConfigurationError(
                        "A loader serves one loop at a time, and a newer loop or load_state_dict has taken "
                        "over from this one. Make a second Loader for the second loop."
                    )
                if position.step == steps:
                    break
                yield self._next_batch(position, steps)
        if position is self._current:
            self._current = self._start_of(position.epoch + 1)

    def _next_batch(self, position: _Position, steps: int) -> Batch:
        began = perf_counter()
        if position.prefetcher is None:
            layouts = [self._split.layout] if position.evaluating else self._split.layouts
            plan = RankPlan(
                position.plan, layouts, position.epoch, position.step, self._rank, self._world_size
            )
            windows = Windows(self._split, self._fields, plan, self._memory, prefetch=self._prefetch > 0)
            work = self._work.begin(
                position.plan.seed,
                position.epoch,
                self._device,
                ahead=self._prefetch > 0,
                evaluating=position.evaluating,
                share=range(position.step + position.turn, steps, position.turns),
            )
            gatherer = gatherer_for(torch.device("cpu") if work else self._device, self._casts)
            position.prefetcher = BatchPrefetcher(windows, plan, self._prefetch, gatherer, self._tokens, work)
        batch, rows, global_rows, tokens, _, _ = next(position.prefetcher.batches)
        self.tokens_per_row = tokens and tokens / rows
        position.step += 1
        if listener := active_listener():
            waited = perf_counter() - began
            info = BatchInfo(
                rows, global_rows, self._world_size, position.epoch, position.step, steps, waited, tokens
            )
            try:
                listener.after_batch(self, info)
            except BaseException:
                position.step -= 1  # the loop never gets this batch
                raise
        position.restored = False
        return batch

    def _start_of(self, epoch: int) -> _Position:
        plan = plan_for_new_epoch(self._current.plan, self._split.layouts, self._world_size)
        if epoch == self._version_1_epoch:
            plan = version_1_plan(plan, self._split.layout, self._world_size)
        return _Position(plan, epoch)

    def _move_to(self, position: _Position) -> None:
        self._current.superseded = True
        self._current.close()
        self._current = position

    def _check_rows(self, least_batch: int) -> None:
        where, rows = f"Split {self._identity['split']!r} of {self._dataset.uri}", self._split.layout.rows
        if rows < self._world_size:
            raise DataError(
                f"{where} has fewer rows ({rows}) than there are ranks ({self._world_size}), and each "
                f"needs one. Use at most {rows} ranks, or give the split more rows."
            )
        if rows < least_batch:
            raise DataError(
                f"{where} has fewer rows ({rows}) than a global batch ({least_batch}), so drop_last would "
                "leave no batch. Leave it out, or use a smaller batch."
            )
