import os
import tomllib

import pytest

from airflow_torch.errors import ConfigurationError
from airflow_torch.packaging.bundle import MOST_BYTES, NEEDS_AIRFLOW, pack_code, unpack


@pytest.mark.parametrize(
    "ignore_file", [b"*.log\ndata/\n!keep.log\n", b"\xef\xbb\xbf*.log\r\ndata/ \r\n!keep.log"]
)
def test_a_folder_travels_without_what_is_ignored(tmp_path, ignore_file):
    code = tmp_path / "fares"
    for name in ("run.sh", "sub/é.py", "a.log", "keep.log", "data/x", ".env", "__pycache__/m.pyc"):
        (code / name).parent.mkdir(parents=True, exist_ok=True)
        (code / name).write_text(name)
    (code / "run.sh").chmod(0o755)
    (code / ".airflow-torch-ignore").write_bytes(ignore_file)

    unpack(pack_code(code), there := tmp_path / "there")

    arrived = {str(file.relative_to(there / "fares")) for file in there.rglob("*") if file.is_file()}
    assert arrived == {".airflow-torch-ignore", "run.sh", "sub/é.py", "keep.log"}
    assert os.access(there / "fares/run.sh", os.X_OK)


def test_a_folder_past_the_limit_is_refused_with_its_largest_file(tmp_path):
    with (tmp_path / "weights.bin").open("wb") as stream:
        stream.truncate(MOST_BYTES + 1)

    with pytest.raises(ConfigurationError, match=r"weights\.bin .*\.airflow-torch-ignore"):
        pack_code(tmp_path)


def test_the_package_travels_without_the_folders_that_may_import_airflow(pytestconfig):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())
    contracts = project["tool"]["importlinter"]["contracts"]
    [allowed] = [one["allowed_importers"] for one in contracts if one.get("protected_modules") == ["airflow"]]
    assert {name.removeprefix("airflow_torch.") for name in allowed} == NEEDS_AIRFLOW
