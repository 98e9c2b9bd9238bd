"""Which checkpoints are kept: the last few, and the best by a metric."""

from airflow_torch.errors import DamagedDataError
from airflow_torch.training.checkpoint.store import Checkpoint, Store


class Retention:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._losses: dict[Checkpoint, float | None] = {}  # of those known to be committed; lower is better
        self.damaged: set[Checkpoint] = set()

    def best(self) -> Checkpoint | None:
        return self._best(self._committed(self._store.newest_first()))

    def prune(self, keep: int) -> None:
        everything = self._store.newest_first()
        committed = self._committed(everything)
        if not committed:
            return
        newest = committed[0]
        reached = [checkpoint for checkpoint in committed if checkpoint.step <= newest.step]
        spared = {*reached[:keep], self._best(committed)}
        # A newer one may be waiting for another rank's receipt. An older one of a later step did not load,
        # and is worth repairing until training has got that far again.
        for checkpoint in everything:
            if checkpoint < newest and checkpoint.step <= newest.step and checkpoint not in spared:
                self._store.remove(checkpoint)
                self._losses.pop(checkpoint, None)

    def _best(self, committed: list[Checkpoint]) -> Checkpoint | None:
        scored = [(loss, c) for c in committed if (loss := self._losses[c]) is not None]
        return min(scored)[1] if scored else None

    def _committed(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        for checkpoint in set(checkpoints) - self._losses.keys() - self.damaged:
            if ranks := self._store.committed_ranks(checkpoint):
                try:
                    score = self._store.receipt(checkpoint, 0, ranks).get("score")
                except DamagedDataError:
                    self.damaged.add(checkpoint)
                    continue
                self._losses[checkpoint] = score and score["value"] * (1 if score["mode"] == "min" else -1)
        return [c for c in checkpoints if c in self._losses and c not in self.damaged]
