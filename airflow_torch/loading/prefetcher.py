"""The batches of one pass over a rank's plan. One thread fills windows, and others gather batches."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import count, repeat

from airflow_torch.datasets.prefetch import Prefetcher
from airflow_torch.loading.batch_work import THREAD_NAME, Step, WorkPass
from airflow_torch.loading.buffers import WindowBuffer
from airflow_torch.loading.cores import gather_threads
from airflow_torch.loading.devices import Gatherer
from airflow_torch.loading.rank_plan import RankPlan, StepGroup
from airflow_torch.loading.token_count import TokenCounter
from airflow_torch.loading.windows import FilledWindow, Windows

# Batches are gathered several at a time, since each result of a thread competes with the loop for the GIL.
_GATHER_BYTES = 2 << 20
_GATHER_BATCHES = 1024  # on a GPU each tensor is padded, which in tiny batches would add up

_GATHER_DEPTH = 3


class BatchPrefetcher:
    def __init__(
        self,
        windows: Windows,
        plan: RankPlan,
        prefetch: int,
        gatherer: Gatherer,
        tokens: TokenCounter,
        work: WorkPass | None = None,
    ) -> None:
        self._windows = windows
        self._gatherer = gatherer
        self._tokens = tokens
        self._filler = Prefetcher(1 if prefetch else 0, THREAD_NAME)
        self._gatherers = Prefetcher(gather_threads() if prefetch else 0, THREAD_NAME)
        self._window_depth = -(-min(prefetch, plan.steps_left) // plan.window_steps)
        self._work, self._gathered = work, self._steps()
        self.batches = work.steps(self._gathered) if work else self._gathered

    def close(self, *, finished: bool) -> None:
        """Release the threads and the files, and the buffers unless the pass ran to its end."""
        self._windows.stop()
        self.batches.close()
        self._gathered.close()
        if self._work:
            self._work.close()
        self._gatherers.close()
        self._filler.close()
        self._windows.close(finished=finished)

    def _steps(self) -> Generator[Step]:
        for window in self._filler.results(repeat(self._windows.fill), self._window_depth):
            if window is None:
                return
            for steps in self._gatherers.results(self._gather_calls(window), _GATHER_DEPTH):
                yield from steps
            self._windows.release(window.buffer)

    def _gather_calls(self, window: FilledWindow) -> Iterator[Callable[[], Iterable[Step]]]:
        row_bytes = self._gatherer.row_bytes(window.buffer)
        for group in window.groups:
            table = group.positions
            steps = max(1, min(_GATHER_BYTES // (table.shape[1] * row_bytes), _GATHER_BATCHES))
            for first in range(0, len(table), steps):
                part = group._replace(
                    positions=table[first : first + steps], first_step=group.first_step + first
                )
                yield partial(self._gather, window.buffer, part)

    def _gather(self, buffer: WindowBuffer, group: StepGroup) -> Iterable[Step]:
        batches = self._gatherer.gather(buffer, group.positions)
        rows, global_rows = repeat(group.positions.shape[1]), repeat(group.global_rows)
        tokens = self._tokens.count(buffer, group.positions)
        return zip(batches, rows, global_rows, tokens, count(group.first_step), repeat(group.first_slot))
