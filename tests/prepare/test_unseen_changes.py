"""What a transform reads as it runs is in no reuse key, so by default it runs every time."""

import importlib
import os
import sys
import time

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.support.prepare import run_prepare, stored


@pytest.mark.parametrize("change", ["clock", "variable", "lookup", "package", "module"])
def test_a_transform_sees_the_change(tmp_path, monkeypatch, change):
    def transform(batch):
        import installed_rules

        return {
            "clock": [time.time_ns()],
            "variable": [int(os.environ["RULE"])],
            "lookup": pyarrow.csv.read_csv(tmp_path / "lookup.csv")["rule"],
            "package": [installed_rules.RULE],
            "module": [importlib.import_module("loaded_rules").RULE],
        }

    def run(**changed):
        rules = dict.fromkeys(("variable", "lookup", "package", "module"), 1) | changed
        monkeypatch.setenv("RULE", str(rules["variable"]))
        (tmp_path / "lookup.csv").write_text(f"rule\n{rules['lookup']}\n")
        for name, rule in {"installed_rules": rules["package"], "loaded_rules": rules["module"]}.items():
            (site / f"{name}.py").write_text(f"RULE = {rule}")
            sys.modules.pop(name, None)
        return stored(run_prepare(tmp_path / "w", source, transform=transform))[change][0]

    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    pq.write_table(pa.table({"id": [1]}), source := tmp_path / "source.parquet")

    before, start, after = run(), time.time_ns(), run(**{change: 2})

    assert before < start < after if change == "clock" else (before, after) == (1, 2)
