"""The browser that the other tests rely on."""

import threading

import pytest

from tests.support.network import network
from tests.support.web import web

pytestmark = pytest.mark.slow


def test_its_requests_outlast_the_network_of_another_test(browser, tmp_path):
    has_changed = threading.Event()

    def reply(request):
        assert request.path == "/" or has_changed.wait(180)
        return 200, b"", {"Content-Type": "text/html"}

    with web(reply) as url, browser.new_page() as page:
        page.goto(url)
        # More than it has connections for: those that wait for one were dropped.
        page.evaluate("() => { asked = [...Array(10).keys()].map((n) => fetch(`/${n}`)) }")
        with network(tmp_path):
            page.wait_for_timeout(1000)
        has_changed.set()

        assert page.evaluate("Promise.allSettled(asked).then((all) => all.map((one) => one.status))") == (
            ["fulfilled"] * 10
        )
