"""A browser on an Airflow of `tests.support.scheduler`, where everyone is an admin."""

from contextlib import contextmanager

from tests.support.browser import chromium, open_tab, watched_page


class Viewer:
    def __init__(self, page, url):
        self.page, self.url = page, url

    @contextmanager
    def tab(self, task):
        yield open_tab(self.page, self.url, task.dag_id, task.run_id, task.task_id)
        self.page.goto("about:blank")  # or its polling would slow the rest


@contextmanager
def viewer_of(airflow):
    url, token = airflow.home.env["AIRFLOW__API__BASE_URL"], airflow.api.headers["Authorization"].split()[1]
    with chromium() as browser, watched_page(browser, url) as page:
        page.context.add_cookies([{"name": "_token", "value": token, "url": url}])
        yield Viewer(page, url)
