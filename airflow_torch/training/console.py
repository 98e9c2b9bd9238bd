"""Messages for the task's log. They are printed, so that the script's own logging set-up cannot hide them."""

from contextlib import suppress


def info(message: str) -> None:
    # A lost reader must not keep the rank from its last checkpoint.
    with suppress(OSError):
        print(message, flush=True)


def warn(message: str) -> None:
    info(f"WARNING: {message}")
