"""Scores a new model and the current one from their training results, and tells whose fault a failure is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_torch.datasets.dataset import Dataset
from airflow_torch.errors import AirflowTorchError, ConfigurationError, DataError
from airflow_torch.inference.config import ScoringConfig
from airflow_torch.inference.contest import Contest, Contestant, Score
from airflow_torch.prepare.files import FileColumns
from airflow_torch.storage.location import Location
from airflow_torch.workspace.model_files import find_model


class Scores(NamedTuple):
    new: Score
    current: Score | None
    trouble: AirflowTorchError | None  # why the current model has no score

    def __str__(self) -> str:
        rival = (
            f"the current one {_figure(self.current)}" if self.current else "there is none to compare it with"
        )
        return f"on {self.new.rows:,} rows: the new model has {_figure(self.new)}, and {rival}"


@dataclass(frozen=True)
class HeadToHead:
    """With the functions that the task gives in place of each model's stored ones."""

    contest: Contest
    locate: Callable[..., Location]
    build: Callable[..., Any] | None
    build_kwargs: Mapping[str, Any] = field(repr=False)
    transforms: Sequence[Callable[..., Any]]
    transform_kwargs: Mapping[str, Any] | None = field(repr=False)
    files: FileColumns | None
    batch_size: int

    def score(self, new_result: Mapping[str, Any], current_result: Mapping[str, Any] | None) -> Scores:
        new, current, trouble = self._contestant(new_result), None, None
        try:
            rival = None if current_result is None else self._contestant(current_result)
            current = rival and self.contest.score(rival, new)
        except AirflowTorchError as error:
            rival, trouble = None, error
        score = self.contest.score(new, rival)  # if this fails too, the fault is not the current model's
        if current and current.rows != score.rows:
            counts = f"{current.rows:,} rows, and the new one's {score.rows:,}"
            return Scores(score, None, ConfigurationError(f"Its transform gives {counts}."))
        return Scores(score, current, trouble)

    def _contestant(self, result: Mapping[str, Any]) -> Contestant:
        model = find_model("model", result, self.locate)
        config = ScoringConfig(
            model, self.build, self.build_kwargs, files=self.files, batch_size=self.batch_size
        )
        return Contestant.of(config, self.transforms, self.transform_kwargs)


def open_raw_rows(reference: Any, open_dataset: Callable[[Any], Dataset]) -> Dataset:
    """A prepared dataset holds one model's encoding, so the contest goes back to its input."""
    dataset = open_dataset(reference)
    if not (source := dataset.manifest.details.get("input")):
        return dataset
    try:
        return open_dataset(source)
    except (ConfigurationError, DataError) as error:
        raise ConfigurationError(
            f"dataset was prepared from {source}, which cannot be opened. Pass what prepare gets. {error}"
        ) from None


def _figure(score: Score) -> str:
    return "no finite value" if score.value is None else f"{score.value:g}"
