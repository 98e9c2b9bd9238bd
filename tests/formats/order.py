"""An unbroken run to compare with one that was saved in version 1, and ends its epoch in that order."""

from contextlib import contextmanager
from unittest.mock import patch

from airflow_torch.training import Loader

REFERENCE = "unbroken-v1"  # the name of its folder


@contextmanager
def version_1_order(folder, epochs=1):
    """In that folder's first epochs."""
    start_of, init = Loader._start_of, Loader.__init__

    def start_of_epoch(self, epoch):
        self._version_1_epoch = epoch if epoch < epochs else None
        return start_of(self, epoch)

    def init_at_start(self, *arguments, **options):
        init(self, *arguments, **options)
        self._current = self._start_of(0)

    if not str(folder).endswith(REFERENCE):
        yield
        return
    with patch.multiple(Loader, _start_of=start_of_epoch, __init__=init_at_start):
        yield
