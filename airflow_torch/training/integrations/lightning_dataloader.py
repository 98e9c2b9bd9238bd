"""Puts Lightning's loaders at the top of each epoch, and at the right batch after a resume."""

import warnings
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from airflow_torch.loading.loader import Loader
from airflow_torch.rank.status import rank_status
from airflow_torch.training.console import warn
from airflow_torch.training.integrations.lightning_internals import LoopData, evaluation_data, train_fetcher

_RANDOM = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class _RecordingSampler:
    """Stands in for a sampler whose order cannot be drawn again, so that a checkpoint can hold that order."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, self._attribute)
        self._order: list[Any] = []
        self.replayed: list[Any] | None = None  # to be used in place of a new draw
        vars(loader)[self._attribute] = self  # a DataLoader refuses the plain assignment

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self._order = list(self._sampler) if self.replayed is None else self.replayed
        yield from self._order

    def is_in(self, loader: Any) -> bool:
        return loader is self._loader

    def remove(self) -> None:
        vars(self._loader)[self._attribute] = self._sampler

    def order_state(self) -> dict[str, torch.Tensor] | None:
        """None unless the order is of numbers, or of lists of numbers."""
        if all(isinstance(one, Integral) for one in self._order):
            return {"rows": torch.tensor(self._order, dtype=torch.int64)}
        try:
            batches = [np.asarray(batch).astype(np.int64, casting="safe") for batch in self._order]
            rows = np.concatenate(batches)
        except (TypeError, ValueError):
            return None
        sizes = torch.tensor(list(map(len, batches)))
        return {"rows": torch.from_numpy(rows), "sizes": sizes} if rows.ndim == 1 else None

    def replay(self, stored: dict[str, torch.Tensor]) -> None:
        rows = stored["rows"].split(stored["sizes"].tolist()) if "sizes" in stored else stored["rows"]
        self.replayed = [one.tolist() for one in rows]


class LoaderPositioner:
    """For one call of `fit`. `seeds` are by a loader's number; with None, torch's samplers are left alone."""

    def __init__(self, seeds: dict[int, int] | None) -> None:
        self.seeds = seeds
        self._used_fetcher: Any = None
        self._recorder: _RecordingSampler | None = None

    def order(self) -> dict[str, torch.Tensor] | None:
        """The epoch's, where a resume needs it."""
        return self._recorder.order_state() if self._recorder else None

    def close(self) -> None:
        if self._recorder:
            self._recorder.remove()
        self._recorder = None

    def note_batch(self, trainer: Any) -> None:
        self._used_fetcher = train_fetcher(trainer)

    def begin_epoch(self, trainer: Any) -> None:
        """Lightning's own `set_epoch` reaches neither a Loader in a DataLoader nor a random sampler."""
        loop = trainer.fit_loop
        data = LoopData(loop)
        loaders, fetcher = data.loaders, data.fetcher
        self._record_order(loaders)
        if not (
            self._recorder
            or any(_inner_loader(loader) or self._samplers_to_seed(loader) for loader in loaders)
        ):
            return
        if fetcher is self._used_fetcher:
            self._set_epoch(loaders, trainer.current_epoch)
        elif not (loop.epoch_loop.restarting and _batches_done(loop)):
            data.stop_workers()  # they have begun, perhaps at the wrong place
            self._set_epoch(loaders, trainer.current_epoch)
            is_resuming = loop.epoch_loop.restarting or getattr(loop, "is_resuming", False)
            if is_resuming or trainer.current_epoch == 0:  # otherwise Lightning makes a new iterator
                with torch.random.fork_rng(devices=[]):  # the script's seeded draws stay its own
                    iter(fetcher)

    def resume(self, trainer: Any, order: dict[str, torch.Tensor] | None) -> None:
        """Lightning would begin a loader without a state at the top of its first epoch, and repeat rows."""
        loop = trainer.fit_loop
        data = LoopData(loop)
        loaders, fetcher = data.loaders, data.fetcher
        data.load_pending_states()
        if any(map(_has_state, loaders)):
            return
        done = _batches_done(loop)
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
        self._record_order(loaders)
        if self._recorder and order:
            self._recorder.replay(order)
        elif done and trainer.is_global_zero and not all(map(_has_known_order, loaders)):
            warn(
                f"The resume leaves out the first {done} batches of this epoch. Unless the order of your "
                "data depends only on the epoch, some rows are repeated and others missed in it. Use a "
                "Loader, or a sampler with set_epoch."
            )
        data.stop_workers()  # they have begun at the wrong place
        self._set_epoch(loaders, trainer.current_epoch)
        if len(loaders) == 1 and (inner := _inner_loader(loaders[0])) and loaders[0].batch_size is None:
            inner.set_epoch(trainer.current_epoch, done)
            done = 0
        iter(fetcher)
        for _ in range(done):
            next(fetcher)
            rank_status.progress_count += 1
        fetcher.fetched -= done  # the loop adds them itself

    def _record_order(self, loaders: list[Any]) -> None:
        if self._recorder and self._recorder.is_in(loaders[0]):
            self._recorder.replayed = None
            return
        self.close()
        if self.seeds is not None and len(loaders) == 1 and _has_own_sampler(loaders[0]):
            self._recorder = _RecordingSampler(loaders[0])

    def _set_epoch(self, loaders: list[Any], epoch: int) -> None:
        for number, loader in enumerate(loaders):
            if _has_state(loader):
                continue
            if inner := _inner_loader(loader):
                inner.set_epoch(epoch, 0)
            for holder in (loader, getattr(loader, "batch_sampler", None)):  # those that Lightning tells
                if set_epoch := getattr(getattr(holder, "sampler", None), "set_epoch", None):
                    set_epoch(epoch)
            for sampler in self._samplers_to_seed(loader):
                assert self.seeds is not None
                own = sampler.generator
                self.seeds.setdefault(number, own.initial_seed() if own else torch.initial_seed() + number)
                mixed = np.random.SeedSequence([self.seeds[number], epoch]).generate_state(1)[0]
                sampler.generator = torch.Generator(own.device if own else "cpu").manual_seed(int(mixed))

    def _samplers_to_seed(self, loader: Any) -> list[Any]:
        if self.seeds is None or _has_state(loader):
            return []
        return [sampler for sampler in _samplers(loader) if type(sampler) in _RANDOM]


def rewind_evaluation(trainer: Any) -> None:
    """Without workers, a shuffled Loader in a DataLoader would go on where the sanity check left it."""
    data = evaluation_data(trainer)
    wrapped = [
        inner for loader in data.loaders if (inner := _inner_loader(loader)) and not loader.num_workers
    ]
    for inner in wrapped:
        inner.set_epoch(trainer.current_epoch, 0)
    if wrapped and data.fetcher.length is None:  # Lightning has read ahead
        iter(data.fetcher)


def _batches_done(loop: Any) -> int:
    progress = loop.epoch_loop.batch_progress
    return 0 if progress.is_last_batch else progress.current.processed


def _inner_loader(loader: Any) -> Loader | None:
    return dataset if isinstance(dataset := getattr(loader, "dataset", None), Loader) else None


def _samplers(loader: Any) -> list[Any]:
    """Beside a batch sampler of the script's own, the DataLoader's `sampler` is not used."""
    batches = getattr(loader, "batch_sampler", None)
    outer = getattr(loader, "sampler", None) if batches is None else batches
    return [found for found in (outer, getattr(outer, "sampler", None)) if found is not None]


def _has_state(loader: Any) -> bool:
    return hasattr(loader, "load_state_dict")


def _has_own_sampler(loader: Any) -> bool:
    """One that ends, and whose order may differ when it is drawn again."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    ends = all(hasattr(sampler, "__len__") for sampler in _samplers(loader))
    return ends and not _has_state(loader) and not _has_known_order(loader)


def _has_known_order(loader: Any) -> bool:
    return bool(_inner_loader(loader)) or any(
        type(sampler) in (*_RANDOM, SequentialSampler) or hasattr(sampler, "set_epoch")
        for sampler in _samplers(loader)
    )
