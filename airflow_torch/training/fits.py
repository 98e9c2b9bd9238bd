"""What one training of a script, such as a fold or a phase, must know of those before it."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from torch import nn

from airflow_torch.inference.saving import copy_model
from airflow_torch.inference.wrapping import unwrap
from airflow_torch.storage.location import Location
from airflow_torch.training.console import info
from airflow_torch.workspace.layout import fit_name
from airflow_torch.workspace.model_files import model_in

_numbers = itertools.count(1)
_models: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id
_saved_by: dict[str, int] = {}  # for each folder, the training that last saved a model there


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
def keeping_earlier_model(folder: Location, fit: int) -> Iterator[None]:
    """Around a save of the task's model. One that an earlier training left there is copied aside first."""
    if (earlier := _saved_by.get(folder.uri, fit)) != fit and (model := model_in(folder)):
        copy_model(model, aside := folder / fit_name(earlier))
        info(f"The model of training {earlier} is now in {aside}")
    yield
    _saved_by[folder.uri] = fit
