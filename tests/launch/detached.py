"""Helpers for the tests of launchers whose jobs outlive their task."""

from tests.support.servers import eventually

# It starts at once, since it imports no torch. It ends when the file "go" appears, and saves on SIGTERM.
WAITS = """
    import os, pathlib, signal, sys, time

    def save(*_):
        pathlib.Path(os.environ["AIRFLOW_TORCH_CHECKPOINTS"], "saved").touch()
        sys.exit(143)

    signal.signal(signal.SIGTERM, save)
    print("waiting")
    while not os.path.exists("<folder>/go"):
        time.sleep(0.1)
    print("going")
"""


def wait_for_line(task, text):
    """In the log of a task in a process of its own."""
    log = task.folder / "task.log"
    eventually(lambda: text in log.read_text(), log.read_text)


def kill_worker(task, text):
    """Starts a try, and kills its process once its log has this text. Returns that log."""
    process = task.start(as_retry=True)
    wait_for_line(task, text)
    process.kill()
    process.wait()
    return (task.folder / "task.log").read_text()
