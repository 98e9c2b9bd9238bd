import os
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pytest

from airflow_torch.packaging.fingerprint import FingerprintError, fingerprint_code, fingerprint_folder

DAG = """
import collections, dataclasses, enum, functools, logging, re
import numpy as np
import rules

log = logging.getLogger("dag")
WORDS = {"a", "b", "c", ("d", 1)}
WEIGHTS = np.arange(5000.0)
PATTERN = re.compile("x+")
COUNTS = collections.defaultdict(int, seen=11)
UNUSED = 12

class Mode(enum.Enum):
    FAST = 13

@dataclasses.dataclass
class Scale:
    factor: float = 14.0

    @property
    def twice(self):
        return self.factor * 15

@functools.cache
def depth(n):
    return depth(n - 1) if n else 16

def make(offset):
    def refine(rows, limit=17, *, extra):
        from late import LATE
        log.info("%s", [WORDS for _ in rows if rows in {"p", "q", "r"}])
        return rules.keep(rows), WEIGHTS, PATTERN, COUNTS, Mode.FAST, Scale().twice, depth(2), offset + 18
    return refine

refine = functools.partial(make(19), extra=20)
"""
FILES = {
    "dag.py": DAG,
    "rules.py": (
        "import threading\nLOCK = threading.Lock()\nFLOOR = 21\ndef keep(rows): return rows > FLOOR\n"
    ),
    "late.py": "LATE = 22\n",
}
PRINT = """
import sys
from airflow_torch.packaging.fingerprint import fingerprint_code
from airflow_torch.packaging.imports import importable
for folder in sys.argv[1:]:
    with importable(folder):
        print(fingerprint_code(__import__("dag").refine))
    for name in ("dag", "rules", "late"):
        del sys.modules[name]
"""


def fingerprints(root, edits, hash_seed):
    folders = [root / f"{hash_seed}-{number}" for number in range(len(edits))]
    for folder, (old, new) in zip(folders, edits, strict=True):
        folder.mkdir()
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, new))
    environment = {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
    return subprocess.check_output([sys.executable, "-c", PRINT, *folders], env=environment).split()


def test_only_a_change_of_behaviour_changes_the_fingerprint(tmp_path):
    harmless = [("", ""), ("\ndef ", "\n\n# moved\ndef "), ("12", "99")]
    changes = [(str(number), "99") for number in (11, *range(13, 23))]
    changes += [('"b"', '"z"'), ("x+", "y+"), ("5000.0", "5001.0"), ("rows > F", "rows < F")]
    same = fingerprints(tmp_path, harmless, 1)
    changed = fingerprints(tmp_path, [("", ""), *changes], 2)
    assert set(same) == {changed[0]}
    assert len(set(changed)) == len(changes) + 1


def test_equal_values_of_other_types_differ():
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: None}, [[1], 2], [[1, 2]], None]
    assert len({fingerprint_code(value) for value in values}) == len(values)


def test_a_frame_counts_by_its_content_however_it_was_made():
    def made():
        days = pd.to_datetime(["2024-01-01", None], utc=True)
        return pd.DataFrame({"a": [1, 2], "b": [3, 4], "name": ["x", None], "day": days})

    frame, grown = made(), made()[["a"]]
    for name in ("b", "name", "day"):
        grown[name] = frame[name]
    same = [frame, made(), grown, pd.concat([frame, frame], ignore_index=True).head(2)]
    others = [
        *(frame.assign(b=[3, 5]), frame.assign(name=["x", "y"]), frame.astype({"a": "Int64"})),
        *(frame.astype({"name": "category"}), frame.rename(columns={"a": "c"}), frame.set_axis([5, 6])),
        *(frame["name"], frame["day"], pa.table({"a": ["x"]}), pa.table({"a": ["y"]})),
    ]
    assert len({fingerprint_code(value) for value in same}) == 1
    assert len({fingerprint_code(value) for value in [frame, *others]}) == len(others) + 1


def test_an_unreadable_value_is_named(tmp_path):
    with (tmp_path / "log").open("w") as stream, pytest.raises(FingerprintError, match="stream holds a"):
        fingerprint_code(lambda: stream)


def test_a_folder_counts_by_names_and_content(tmp_path):
    (tmp_path / "a.py").write_text("1")
    first = fingerprint_folder(tmp_path)
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__" / "a.pyc").write_text("x")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert fingerprint_folder(tmp_path) == first
    (tmp_path / "a.py").write_text("2")
    second = fingerprint_folder(tmp_path)
    (tmp_path / "a.py").rename(tmp_path / "b.py")
    assert len({first, second, fingerprint_folder(tmp_path)}) == 3
