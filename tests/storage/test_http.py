"""Web servers that honour Range, and ones that ignore it, as Python's own does."""

import pytest

from airflow_torch.errors import ConfigurationError
from airflow_torch.storage.location import Location
from tests.support.web import web

CONTENT = bytes(range(251)) * 1000


def ignore_range(request):
    return (404, b"") if "absent" in request.path else (200, CONTENT)


def honour_range(request):
    if "absent" in request.path or "Range" not in request.headers:
        return ignore_range(request)
    first, last = request.headers["Range"].removeprefix("bytes=").split("-")
    part = CONTENT[int(first) : int(last) + 1 if last else None]
    return (206 if part else 416), part


@pytest.mark.parametrize("reply", [honour_range, ignore_range])
def test_every_range_is_the_right_one(reply):
    with web(reply) as url:
        file = Location(f"{url}/data")
        for start, end in [(0, 4), (3, 9), (None, 7), (9, None), (5, 10**6), (10**6, 10**6 + 1)]:
            assert file.read_bytes(start, end) == CONTENT[start:end]
        with file.open() as stream:
            assert b"".join(iter(lambda: stream.read(1000), b"")) == CONTENT
        assert [(entry.location, entry.size) for entry in file.files()] == [(file, len(CONTENT))]
        with pytest.raises(FileNotFoundError):
            Location(f"{url}/absent").read_bytes(0, 4)


def test_a_large_file_from_a_server_that_ignores_range_is_refused_by_name():
    with web(lambda _: (200, CONTENT * 40)) as url, Location(f"{url}/data?sig=hidden").open() as stream:
        stream.seek(-8, 2)
        with pytest.raises(ConfigurationError, match=r"/data\?\.\.\. ignores the Range header.*copy it"):
            stream.read()
