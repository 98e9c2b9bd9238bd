"""What one training of a script, such as a fold or a phase, must know of those before it."""

import itertools
from weakref import WeakValueDictionary

from torch import nn

from airflow_torch.inference.wrapping import unwrap

_numbers = itertools.count(1)
_models: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id


def next_fit() -> int:
    """Each resumes from its own checkpoints."""
    return next(_numbers)


def note_model(model: nn.Module) -> bool:
    """Whether it is trained for the first time. One that is trained again must keep what it has learnt."""
    module = unwrap(model)
    is_new = id(module) not in _models
    _models[id(module)] = module
    return is_new
