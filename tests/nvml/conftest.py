import ctypes

import pynvml
import pytest

from tests.support.nvml import pretend_gpus


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives this process and its children GPUs. It may be called again, to change them."""

    def install(cards, *, mask=None, status=0):
        for name, value in pretend_gpus(tmp_path / "driver", cards, status=status).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if mask is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        # A running process no longer reads LD_LIBRARY_PATH.
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(tmp_path / "driver/libnvidia-ml.so.1")))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    return install
