"""Trains a small adapter beside a frozen base, as LoRA does. Both tell which step they are of.

As a program, with a folder: kills a save at each of its calls on the file system in turn, and prints the step
that a resume then finds.
"""

import itertools
import os
import signal
import sys

import torch
from torch import nn

from airflow_torch import training


def train(steps, changes=(), keep=3, before_save=lambda step: None, size=1 << 18):
    """Returns the step that it resumed from, whose weights it has checked. The base moves at `changes`."""
    with training.start() as run:
        weights = {"base": nn.Parameter(torch.zeros(size), False), "adapter": torch.zeros(4)}
        model = run.wrap(nn.ParameterDict(weights)).module
        resumed = run.resume(model=model)
        if resumed:
            assert (model["adapter"] == resumed).all()
            assert (model["base"] == 7 + sum(step <= resumed for step in changes)).all()
        else:
            model["base"].data.fill_(7 + (0 in changes))  # which no script would build again
        while run.global_step < steps:
            run.step()
            model["adapter"].data += 1
            model["base"].data += run.global_step in changes  # through .data, which torch does not count
            before_save(run.global_step)
            run.checkpoint(keep=keep)
        return resumed


def in_a_child(work):
    if not (child := os.fork()):
        work()
        sys.stdout.flush()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def kill_at_call(number, folder):
    calls = itertools.count()

    def watch(event, arguments):
        is_call = event in ("os.remove", "os.rmdir") or (arguments and str(arguments[0]).startswith(folder))
        if is_call and event in ("open", "os.rename", "os.remove", "os.rmdir") and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["AIRFLOW_TORCH_CHECKPOINTS"] = f"{sys.argv[1]}/first"
    train(1)  # imports all that the children need
    for number in itertools.count():
        os.environ["AIRFLOW_TORCH_CHECKPOINTS"] = folder = f"{sys.argv[1]}/{number}"
        assert in_a_child(lambda: train(1)) == 0
        # The base changes, so this save writes frozen files too, and then prunes both kinds of folder.
        code = in_a_child(lambda: train(2, {2}, 1, lambda step: kill_at_call(number, folder)))  # noqa: B023
        assert in_a_child(lambda: print("outcome", train(0, {2}))) == 0
        if code == 0:
            break
