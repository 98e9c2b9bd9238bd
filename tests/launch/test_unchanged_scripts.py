"""Scripts that know nothing of this package."""

import json
import sys
from pathlib import Path

import pytest
from airflow.sdk.exceptions import AirflowFailException

from airflow_torch.errors import OutOfMemoryError, SignalError, UserCodeError
from tests.support.training import Task, regression_dataset, survivors


def test_a_script_gets_its_ranks_arguments_and_folders(tmp_path):
    (tmp_path / "helper.py").write_text("ANSWER = 42")
    awkward = ["--n", "2", "--nnodes=9", "a b; $(echo no) ${HOME}", "", "--", "-m"]
    task = Task(
        tmp_path,
        """
        import json, os, subprocess, sys
        import torch, torch.distributed as dist
        import helper

        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        print("total", total.item(), __name__, helper.ANSWER, os.environ["COLOUR"])
        print("to stderr", file=sys.stderr)
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        if dist.get_rank() == 0:
            json.dump([sys.argv[2:], os.environ["AIRFLOW_TORCH_DATASET"]], open(sys.argv[1], "w"))
        dist.destroy_process_group()
        """,
        args=["${AIRFLOW_TORCH_OUTPUT}/seen.json", *awkward],
        env={"COLOUR": "red"},
        dataset=regression_dataset(tmp_path),
        nproc_per_node="2",
    )

    result = task.run()

    assert json.loads(Path(result["output_uri"], "seen.json").read_text()) == [
        awkward,
        task.arguments["dataset"],
    ]
    assert sorted(task.lines[1:]) == [
        f"[rank {rank}] {line}" for rank in (0, 1) for line in ("to stderr", "total 3 __main__ 42 red")
    ]
    assert (result["world_size"], result["model_uri"], result["metrics"]) == (2, None, {})
    assert not survivors(tmp_path)


def test_a_module_runs_from_the_code_folder(tmp_path):
    (tmp_path / "fares").mkdir()
    (tmp_path / "fares/rates.py").write_text("RATE = 3")
    (tmp_path / "fares/train.py").write_text("from . import rates; print(__name__, rates.RATE)")
    task = Task(tmp_path, module="fares.train", code=str(tmp_path / "fares"), python=sys.executable)

    task.run()
    assert "[rank 0] __main__ 3" in task.lines
    with pytest.raises(AirflowFailException, match=r"No module named fares\.trian"):
        task.run(module="fares.trian")


def test_the_error_is_that_of_the_rank_that_failed_first(tmp_path):
    task = Task(
        tmp_path,
        """
        import torch, torch.distributed as dist

        def score():
            raise KeyError("no such fare")

        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            score()
        dist.all_reduce(torch.zeros(1))
        """,
        nproc_per_node=2,
    )

    with pytest.raises(UserCodeError) as raised:
        task.run()

    first, *traceback = str(raised.value).splitlines()
    assert first.startswith("Rank 1 on ")
    assert first.endswith("raised KeyError: 'no such fare'")
    assert traceback[1] == f'  File "{tmp_path}/train.py", line 9, in <module>'
    assert "in score" in traceback[3]
    assert "Connection" not in str(raised.value)


@pytest.mark.parametrize(
    ("ending", "error", "words"),
    [
        ("sys.exit(3)", UserCodeError, "exited with code 3"),
        ("os._exit(4)", UserCodeError, "exited with code 4"),
        ("os.kill(os.getpid(), signal.SIGKILL)", SignalError, "was killed by SIGKILL"),
        ("bytearray(1 << 60)", OutOfMemoryError, "raised MemoryError"),
    ],
)
def test_each_ending_has_its_error(tmp_path, ending, error, words):
    source = f"import os, signal, sys, time\nif os.environ['RANK'] == '1':\n    {ending}\ntime.sleep(600)"

    with pytest.raises(error, match=f"Rank 1 on .* {words}"):
        Task(tmp_path, source, nproc_per_node=2).run()


def test_checkpoints_and_output_last_across_tries_of_the_same_inputs(tmp_path, caplog):
    caplog.set_level("INFO")
    task = Task(
        tmp_path,
        """
        import os, pathlib, sys
        for name in ("CHECKPOINTS", "OUTPUT"):
            with pathlib.Path(os.environ["AIRFLOW_TORCH_" + name], "tries").open("a+") as tries:
                tries.write("x")
                count = tries.tell()
            print(name, count)
        sys.exit(count < 2)
        """,
    )

    with pytest.raises(UserCodeError):
        task.run()
    task.run()
    assert task.lines[1:] == ["[rank 0] CHECKPOINTS 2", "[rank 0] OUTPUT 2"]

    with pytest.raises(UserCodeError):
        task.run()
    assert "cleared after it had succeeded" in caplog.text
    with pytest.raises(UserCodeError):
        task.run(args=["--faster"])
    assert "these have changed: args" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"script": "/no/such.py"}, "/no/such.py is not"),
        ({"module": "also"}, "one of script and module"),
        ({"args": "--epochs 3"}, "must be a list"),
        ({"args": ["${AIRFLOW_TORCH_DATASET}"]}, "has no dataset"),
        ({"nproc_per_node": "0"}, "at least 1"),
        ({"nnodes": 2}, "one node"),
        ({"launcher": "ray"}, "launcher must be"),
        ({"python": "no-such-python"}, "python must be"),
        ({"dataset": "/no/such/data"}, "no dataset at"),
        ({"start_from": {"model_uri": None}}, "start_from must be"),
    ],
)
def test_bad_configuration_fails_without_retries(tmp_path, arguments, words):
    with pytest.raises(AirflowFailException, match=words):
        Task(tmp_path, "").run(**arguments)
