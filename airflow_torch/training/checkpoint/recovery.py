"""What the ranks do when any of them finds a checkpoint damaged."""

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from airflow_torch.errors import DamagedDataError
from airflow_torch.rank.status import rank_status
from airflow_torch.training.console import warn
from airflow_torch.training.distributed import DistributedContext

_Content = TypeVar("_Content")


def read_together(world: DistributedContext, read: Callable[[], _Content]) -> _Content:
    """Every rank must call this. Each gets what it has read, or all get the first one's DamagedDataError."""
    content, problem = None, None
    try:
        with rank_status.saving():
            content = read()
    except DamagedDataError as error:
        problem = str(error)
    if problem := next(filter(None, world.from_all(problem)), None):
        raise DamagedDataError(problem)
    return cast(_Content, content)


def first_whole(
    world: DistributedContext, folder: object, candidates: Iterable[tuple[int, Callable[[], _Content]]]
) -> _Content:
    """What the first of these steps' checkpoints gives that every rank can read."""
    problems: list[tuple[int, DamagedDataError]] = []
    for step, read in candidates:
        try:
            content = read_together(world, read)
        except DamagedDataError as error:
            problems.append((step, error))
            continue
        for damaged, problem in problems if world.rank == 0 else ():
            warn(
                f"The checkpoint of step {damaged} is damaged or unfinished: {problem} Trying the one before."
            )
        return content
    raise DamagedDataError(
        f"There are checkpoints in {folder}, and none of them loads. "
        + "".join(f"Step {step}: {problem} " for step, problem in problems)
        + "Nothing was deleted. Put the files right and run the task again. To start from zero, move that "
        'folder away, or clear the task with resume="never" on its operator.'
    )
