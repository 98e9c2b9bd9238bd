import pytest

from tests.support.csv_forms import read_csv


@pytest.fixture
def read(tmp_path):
    """The table in files with these contents. `read.report` is then what was found."""

    def read(*contents, options=None, **arguments):
        paths = [tmp_path / f"{index}.csv" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        table, read.report = read_csv(paths, options, **arguments)
        return table

    return read
