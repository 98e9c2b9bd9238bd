"""Seeds, saves and restores the global generators of Python, numpy and torch."""

import random
from typing import Any

import numpy as np
import torch


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seed_rank(seed: int, rank: int, step: int) -> None:
    """Give a rank a stream of its own, so that ranks do not share dropout masks."""
    seed_all(int(np.random.SeedSequence([seed, rank, step]).generate_state(1)[0]))


def portable_state(state: Any) -> tuple[Any, ...]:
    """A RandomState's state with its keys as a list, which loads under any numpy."""
    name, keys, *rest = state
    return name, np.asarray(keys).tolist(), *rest


def capture(device: torch.device) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": portable_state(np.random.get_state(legacy=True)),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def restore(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
