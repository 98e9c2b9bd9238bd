"""What one training of a script, such as a fold or a phase, must know of those before it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from torch import nn

from airflow_torch.inference.model_inputs import FEATURES_NAME
from airflow_torch.inference.wrapping import unwrap
from airflow_torch.storage.location import Location
from airflow_torch.training.console import info
from airflow_torch.workspace.layout import fit_name

_numbers = itertools.count(1)
_models: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id
_saved_by: dict[str, int] = {}  # for each model file, the training that last wrote it


def next_fit() -> int:
    """The number of a training that begins now. Each resumes from its own checkpoints."""
    return next(_numbers)


def register_model(model: nn.Module) -> bool:
    """Returns whether it is trained for the first time."""
    module = unwrap(model)
    is_new = id(module) not in _models
    _models[id(module)] = module
    return is_new


@contextmanager
def keeping_earlier_model(file: Location, fit: int) -> Iterator[None]:
    """Around a save of the task's model. One that an earlier training left there is copied aside first."""
    if (earlier := _saved_by.get(file.uri, fit)) != fit and file.exists():
        aside = file.parent / fit_name(earlier)
        for name in (FEATURES_NAME, file.name):
            with (file.parent / name).local_copy() as path:
                (aside / name).upload(path)
        info(f"The model of training {earlier} is now in {aside}")
    yield
    _saved_by[file.uri] = fit
