"""A pretend NVIDIA driver under the real nvidia-ml-py. It proves our logic, not the driver's."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

GIB = 2**30
DRIVER_NOT_LOADED, VERSION_MISMATCH = 9, 18
EXCLUSIVE = 3


@dataclass(frozen=True)
class Card:
    """`pid` is a process that holds the `used` bytes; `mig` is a number of equal instances."""

    memory: int = 40 * GIB
    used: int = 0
    pid: int = 0
    lost: bool = False
    bad_row: bool = False
    mode: int = 0
    mig: int = 0
    name: str = "Pretend A100"


def uuid(index):
    return f"GPU-{index:02x}abcdef-0000-4000-8000-000000000000"


def mig_uuid(index, instance):
    return f"MIG-{index:02x}{instance:02x}cdef-0000-4000-8000-000000000000"


def pretend_gpus(folder, cards, *, status=0):
    """The environment in which a new process finds these GPUs: a number of them, or a list of `Card`.

    A second call with the same folder changes the GPUs under running processes. Leases are kept there too.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if not (library := folder / "libnvidia-ml.so.1").exists():
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    cards = [Card()] * cards if isinstance(cards, int) else cards
    lines = [_line(-1, card, card.memory, uuid(index)) for index, card in enumerate(cards)]
    for index, card in enumerate(cards):
        lines += [_line(index, card, card.memory // card.mig, mig_uuid(index, i)) for i in range(card.mig)]
    (folder / "draft").write_text("\n".join([str(status), *lines, ""]))
    (folder / "draft").replace(folder / "gpus")
    return {
        "LD_LIBRARY_PATH": str(folder),
        "PRETEND_NVML": str(folder / "gpus"),
        "AIRFLOW_TORCH_GPU_LOCKS": str(folder / "locks"),
    }


def _line(parent, card, memory, name):
    numbers = [parent, card.lost, card.mig > 0, card.mode, card.bad_row, card.pid, memory, card.used]
    return " ".join([*(str(int(number)) for number in numbers), name, card.name])
