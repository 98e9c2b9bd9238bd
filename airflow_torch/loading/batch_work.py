"""What is done to each batch at load time: pictures are decoded, and the user's transform is applied.

Decoding releases the GIL, and runs in threads. A transform runs in processes: it may be pure Python, and it
draws from global generators, which a thread would share with the loop.
"""

import hashlib
import logging
import os
import pickle
import random
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import get_worker_info

from airflow_torch.datasets.columns import images
from airflow_torch.datasets.columns.fields import prefix_errors
from airflow_torch.datasets.prefetch import Prefetcher
from airflow_torch.errors import ConfigurationError
from airflow_torch.loading.cores import rank_cores
from airflow_torch.loading.devices import Batch, Gatherer, gatherer_for
from airflow_torch.settings.arguments import as_bool, as_int

if TYPE_CHECKING:
    from airflow_torch.loading.worker_processes import WorkerProcesses

log = logging.getLogger(__name__)

MAX_WORKERS = 256
# By default. More threads would wait for the GIL, and each process holds a torch of its own.
_MOST_THREADS, _MOST_PROCESSES = 16, 8
THREAD_NAME = "airflow-torch-prefetch"

# A batch, its rows, the rows on all ranks, its tokens, its step in the epoch, and its first row's slot in the
# global batch.
Step = tuple[Batch, int, int, int, int, int]


class Place(NamedTuple):
    """All that a batch's randomness comes from."""

    seed: int
    epoch: int
    step: int
    first_slot: int

    def key(self, row: int = 0) -> str:
        return f"{self.seed} {self.epoch} {self.step} {self.first_slot + row}"


@dataclass(frozen=True)
class _Recipe:
    """The work itself, in whichever thread or process."""

    image_sizes: dict[str, int]
    transform: Callable[[Batch], Any] | None
    default_dtype: torch.dtype

    def __call__(self, batch: Batch, place: Place, augment: bool) -> Any:
        for name, size in self.image_sizes.items():
            seeds = list(map(place.key, range(len(batch[name])))) if augment else None
            with prefix_errors(f"Column {name!r}"):
                batch[name] = torch.from_numpy(images.decode_images(batch[name], size, seeds))
        if self.transform is None:
            return batch
        torch.set_default_dtype(self.default_dtype)
        with _seeded(place.key()):
            result = self.transform(batch)
        if result is None:
            raise ConfigurationError("The loader's transform returned None. It must return the batch.")
        return {name: _as_tensor(one) for name, one in result.items()} if type(result) is dict else result


class BatchWork:
    """A loader's, for all its passes."""

    def __init__(self, fields: list[pa.Field], transform: Any, workers: int | None, augment: bool) -> None:
        if not (transform is None or callable(transform)):
            raise ConfigurationError(
                f"transform must be a function from a batch to a batch, not a {type(transform).__name__}."
            )
        self._transform = transform
        self._workers = (
            None if workers is None else as_int("workers", workers, minimum=0, maximum=MAX_WORKERS)
        )
        self._augment = as_bool("augment", augment)
        self._image_sizes = {field.name: size for field in fields if (size := images.image_size(field))}
        if self._image_sizes:
            images.libraries()
        elif self._augment:
            raise ConfigurationError(
                "augment=True crops and flips pictures, and none of the columns is a features.Image. "
                "Prepare one, or augment in transform=."
            )
        self._processes: WorkerProcesses | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A lambda too can go to a DataLoader's spawned workers. The processes stay behind."""
        import cloudpickle

        return {**vars(self), "_processes": None, "_transform": cloudpickle.dumps(self._transform)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _transform=pickle.loads(state["_transform"]))

    def begin(
        self, seed: int, epoch: int, device: torch.device, *, ahead: bool, evaluating: bool, share: range
    ) -> "WorkPass | None":
        """None if there is nothing to do. Steps outside `share` are another DataLoader worker's."""
        if self._transform is None and not self._image_sizes:
            return None
        recipe = _Recipe(self._image_sizes, self._transform, torch.get_default_dtype())
        workers = self._workers
        if get_worker_info() or (workers is None and not ahead):
            workers = 0
        elif workers is None:
            workers = min(rank_cores(), _MOST_THREADS if self._transform is None else _MOST_PROCESSES)
        call: Callable[..., Any] = recipe
        interrupt: Callable[[], None] | None = None
        if workers and self._transform is not None:
            if remote := self._in_processes(recipe):
                call, interrupt = remote
            else:
                workers = 0
        # An evaluation is the same in every epoch.
        start = Place(seed, 0 if evaluating else epoch, 0, 0)
        work = partial(_call_with, call, self._augment and not evaluating)
        return WorkPass(work, interrupt, workers, start, share, gatherer_for(device, {}))

    def _in_processes(self, recipe: _Recipe) -> tuple[Callable[..., Any], Callable[[], None]] | None:
        """The transform is copied for each pass, so that it sees what the script has changed since."""
        from airflow_torch.loading.worker_processes import WorkerProcesses
        from airflow_torch.packaging import pickling

        try:
            function = pickling.dumps(recipe)
        except ConfigurationError as error:
            if self._workers is not None:
                error.add_note("With workers=0, the loader's transform runs in the loop's own thread.")
                raise
            log.warning("The transform runs in the loop's thread, not ahead of it. %s", error)
            self._workers = 0
            return None
        if self._processes is None or self._processes.owner != os.getpid():
            self._processes = WorkerProcesses()
        caller = object()
        return partial(self._processes.call, caller, function), partial(self._processes.interrupt, caller)


class WorkPass:
    """One pass's work. Each worker has a batch under way, and one more waits for the first that is free."""

    def __init__(
        self,
        work: Callable[[Batch, Place], Any],
        interrupt: Callable[[], None] | None,
        workers: int,
        start: Place,
        share: range,
        gatherer: Gatherer,
    ) -> None:
        self._work, self._interrupt = work, interrupt
        self._start, self._share = start, share
        self._gatherer = gatherer
        self._threads, self._depth = Prefetcher(workers, THREAD_NAME), workers + 1

    def steps(self, gathered: Iterable[Step]) -> Generator[Step]:
        calls = (partial(self._step, *step) for step in gathered)
        for sent, *rest in self._threads.results(calls, self._depth):
            [batch] = sent
            yield batch, *rest

    def close(self) -> None:
        self._threads.close(wait=False)
        if self._interrupt:
            self._interrupt()
        self._threads.close()

    def _step(self, batch: Batch, rows: int, global_rows: int, tokens: int, step: int, slot: int) -> Any:
        if step not in self._share:
            return [{}], rows, global_rows, tokens, step, slot
        done = self._work(batch, self._start._replace(step=step, first_slot=slot))
        return self._gatherer.send(done), rows, global_rows, tokens, step, slot


def _call_with(call: Callable[..., Any], augment: bool, batch: Batch, place: Place) -> Any:
    return call(batch, place, augment)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    return value


@contextmanager
def _seeded(key: str) -> Iterator[None]:
    """Python's, numpy's and torch's global generators. `torch.manual_seed` would also seed the GPUs'."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    words = np.frombuffer(hashlib.sha256(key.encode()).digest(), "<u4")
    random.seed(words[:3].tobytes())
    np.random.seed(words[3:7])
    torch.default_generator.manual_seed(int(words[7]))
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])
