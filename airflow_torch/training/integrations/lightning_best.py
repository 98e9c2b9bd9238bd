"""ModelCheckpoint's best: keeps it across a retry, and makes it the task's model once it is tested.

Lightning forgets it when its folder has changed. `lightning_logs/version_<n>` changes with each try, and so
may the task's output folder and the working directory.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fsspec
import torch

from airflow_torch.training.checkpoint import safe_load
from airflow_torch.training.console import info, warn
from airflow_torch.training.integrations.callback_run import CallbackRun

# A resume does not read them, and they may hold any object.
HYPERPARAMETERS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)
_PATHS = ("best_model_path", "kth_best_model_path", "last_model_path")


class BestModelTracker:
    """The weights that a fit has saved as the task's model. Only rank 0 has one."""

    def __init__(self, run: CallbackRun, trainer: Any, model: torch.nn.Module) -> None:
        self._run = run
        self._best_file = getattr(trainer.checkpoint_callback, "best_model_path", "")
        self._checksums = _checksums(model.state_dict())

    def adopt_if_best(self, model: torch.nn.Module) -> bool:
        """Whether this model's metrics belong in the result. If it has the best weights, they are saved."""
        if (checksums := _checksums(model.state_dict())) == self._checksums:
            return True
        best = self._read_best()
        if _checksums(best.get("state_dict", {})) != checksums:
            info("These weights are not those of the task's model, so their metrics stay out of the result.")
            return False
        info(f"The task's model is now the best one, of step {best['global_step']}.")
        self._run.replace_model(model, best["global_step"])
        self._checksums = checksums
        return True

    def _read_best(self) -> dict[str, Any]:
        if not self._best_file:
            return {}
        store, path = fsspec.core.url_to_fs(self._best_file)
        if not store.isfile(path):
            return {}
        with store.open(path) as stream:

            def read() -> Any:
                stream.seek(0)
                return torch.load(stream, map_location="cpu", weights_only=True)

            return safe_load.load(stream, unused=HYPERPARAMETERS, read=read)


def _checksums(state: Mapping[str, Any]) -> list[int]:
    tensors = (value.detach().cpu().flatten() for value in state.values() if isinstance(value, torch.Tensor))
    return [zlib.crc32(tensor.contiguous().view(torch.uint8).numpy().data) for tensor in tensors]


def carry_over_best(trainer: Any, states: dict[str, Any], former_directory: str | None) -> None:
    """Edits the callbacks' states in a checkpoint that is about to be loaded. Every rank must call this."""
    for callback in trainer.checkpoint_callbacks:
        state = states.get(callback.state_key) or {}
        if not (state.get("monitor") and state.get("best_k_models")):
            continue
        if former_directory:
            state |= _rebase_paths(state, former_directory, str(Path.cwd()))
        old, new = state.get("dirpath", ""), getattr(callback, "dirpath", "")
        found = _find_best_folder(state, old, new) if trainer.is_global_zero else None
        if found := trainer.strategy.broadcast(found):
            state |= _rebase_paths(state, old, found) | {"dirpath": new}
        elif trainer.is_global_zero:
            warn(
                f"ModelCheckpoint's files in {old} are gone, so its best is only the best from here on. "
                "Leave its dirpath out, or make it a relative one, which a retry keeps."
            )


def _find_best_folder(state: dict[str, Any], old: str, new: str) -> str | None:
    """A logger's folders stay, and the best may lie in any try's. The output folder moves to the new try."""
    if any(_has_files(path.rpartition("/")[0]) for path in state["best_k_models"]):
        return old
    return new if _has_files(new) else None


def _has_files(folder: str) -> bool:
    store, path = fsspec.core.url_to_fs(folder)
    return bool(store.isdir(path) and store.ls(path))


def _rebase_paths(state: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    def moved(path: str) -> str:
        return new + path.removeprefix(old) if f"{path}/".startswith(f"{old}/") else path

    scores = {moved(path): score for path, score in state["best_k_models"].items()}
    return {name: moved(state[name]) for name in (*_PATHS, "dirpath")} | {"best_k_models": scores}
