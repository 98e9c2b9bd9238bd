"""What a user's function can read as it runs, and no reuse key shows."""

import importlib
import os
import sys
import time

import pyarrow.csv
import pytest

from airflow_torch.packaging import imports


@pytest.fixture(params=["clock", "variable", "lookup", "package", "module"])
def unseen(request, tmp_path, monkeypatch):
    """A function that reads a number, and one that sets it."""
    (packages := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    imports._library_folders.cache_clear()  # so that what lies there counts as installed

    def from_package():
        import installed_rules

        return installed_rules.RULE

    def change(number):
        monkeypatch.setattr(time, "process_time_ns", lambda: number)
        monkeypatch.setenv("RULE", str(number))
        (tmp_path / "lookup.csv").write_text(f"rule\n{number}\n")
        (packages / "installed_rules.py").write_text(f"RULE = {number}")
        sys.modules.pop("installed_rules", None)
        importlib.invalidate_caches()

    lookup = str(tmp_path / "lookup.csv")
    readers = {
        "clock": lambda: time.process_time_ns(),
        "variable": lambda: int(os.environ["RULE"]),
        "lookup": lambda: pyarrow.csv.read_csv(lookup)["rule"][0].as_py(),
        "package": from_package,
        "module": lambda: importlib.import_module("installed_rules").RULE,
    }
    yield readers[request.param], change
    sys.modules.pop("installed_rules", None)
    imports._library_folders.cache_clear()
