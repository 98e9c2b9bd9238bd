"""Every private name of the Hugging Face Trainer that we touch. Its test fails when one of them moves."""

import inspect
from collections.abc import Callable
from functools import partial
from traceback import walk_stack
from typing import Any

from transformers import Trainer

SAVE_CHECKPOINT = "_save_checkpoint"
LOAD_BEST_MODEL = "_load_best_model"
GET_DATALOADER = "_get_dataloader"


def find_calling_trainer() -> Any:
    """No hook of a callback is given the Trainer, but its constructor is among `on_init_end`'s callers."""
    selves = (frame.f_locals.get("self") for frame, _ in walk_stack(inspect.currentframe()))
    return next(found for found in selves if isinstance(found, Trainer))


def wrap_method(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Of this one Trainer. `wrapper` gets it and the original method, before the method's arguments."""
    setattr(trainer, name, partial(wrapper, trainer, getattr(trainer, name)))


def model_input_names(trainer: Any) -> list[str]:
    """The columns that `remove_unused_columns` keeps."""
    trainer._set_signature_columns_if_needed()
    return trainer._signature_columns
