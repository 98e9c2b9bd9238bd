"""Chromium, and a look at a Torch view in each theme and width."""

import io
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, urlsplit

from PIL import Image
from playwright.sync_api import expect, sync_playwright

from tests.support.airflow_cli import CHECKOUT

HOSTILE = "<img src=x onerror=alert(1)>"
SCREENSHOTS = CHECKOUT / ".screenshots"

expect.set_options(timeout=300_000)

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_STATIC = CHECKOUT / "airflow_torch/ui/static"
_WIDTHS, _HEIGHT = (800, 1440), 1100

_SET_THEME = """([theme, other]) => {
  document.documentElement.classList.remove(other);
  document.documentElement.classList.add(theme);
}"""
# Charts follow their width a frame late.
_SETTLE = "() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
_FAULTS = r"""() => {
  const faults = [], root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) faults.push("The page scrolls sideways");
  if (document.querySelector("img, [onerror]")) faults.push("Text has become markup");
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
  while (texts.nextNode()) {
    const node = texts.currentNode;
    if (/\b(undefined|NaN)\b|\[object /.test(node.data)) faults.push(`A missing value: ${node.data}`);
    // An address or a traceback has to break somewhere, and so has a very long word.
    if (node.parentElement.closest("code, pre")) continue;
    for (const { 0: word, index } of node.data.matchAll(/(?<!\S)[\w,.%]{2,20}(?!\S)/g)) {
      range.setStart(node, index);
      range.setEnd(node, index + word.length);
      const lines = new Set([...range.getClientRects()].map((box) => Math.round(box.top)));
      if (lines.size > 1) faults.push(`A broken word: ${word}`);
    }
  }
  return faults;
}"""


@contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "Chromium is not installed. Run scripts/install-test-tools.sh."
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        source, library = Path(__file__).with_name("no_netlink.c"), f"{folder}/no_netlink.so"
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
        env = {**os.environ, "LD_PRELOAD": library}
        yield playwright.chromium.launch(executable_path=path, args=[*_QUIET, _ONLY_LOOPBACK], env=env)


@contextmanager
def watched_page(browser, url):
    """Fails at its end if one of our views raised an error, opened a dialog or asked another server."""
    # Without a GPU, an animation takes a sixth of a core.
    appearance = {"viewport": {"width": _WIDTHS[-1], "height": _HEIGHT}, "reduced_motion": "reduce"}
    with browser.new_context(**appearance) as context:
        page, dialogs, errors, requests = context.new_page(), [], [], []
        page.set_default_timeout(180_000)
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: "airflow-torch/" in (error.stack or "") and errors.append(error))
        page.on("request", lambda request: request.frame.parent_frame and requests.append(request.url))
        yield page
    assert (dialogs, errors) == ([], [])
    assert [request for request in requests if not request.startswith(f"{url}/")] == []


def open_tab(page, url, dag_id, run_id, task_id, map_index=None):
    mapped = "" if map_index is None else f"/mapped/{map_index}"
    page.goto(f"{url}/dags/{dag_id}/runs/{quote(run_id)}/tasks/{task_id}{mapped}/plugin/torch")
    return page.frame_locator("iframe[title=Torch]")


def stat(tab, label):
    return tab.locator(f"dt:text-is('{label}') + dd")


def look(page, name):
    """Checks the open view, light and dark, narrow and wide, and leaves the pictures in .screenshots."""
    frame = next(frame for frame in page.frames if "/airflow-torch/" in frame.url)
    SCREENSHOTS.mkdir(exist_ok=True)
    sheet, faults, backgrounds = Image.new("RGB", (sum(_WIDTHS), 2 * _HEIGHT)), [], set()
    for column, width in enumerate(_WIDTHS):
        page.set_viewport_size({"width": width, "height": _HEIGHT})
        for row, (theme, other) in enumerate([("dark", "light"), ("light", "dark")]):
            page.evaluate(_SET_THEME, [theme, other])
            frame.evaluate(_SETTLE)
            picture = page.screenshot(path=SCREENSHOTS / f"{name}-{theme}-{width}.png")
            sheet.paste(Image.open(io.BytesIO(picture)), (column * _WIDTHS[0], row * _HEIGHT))
            faults += [f"{theme}, {width} px: {fault}" for fault in frame.evaluate(_FAULTS)]
            backgrounds.add(frame.evaluate("getComputedStyle(document.body).backgroundColor"))
    sheet.save(SCREENSHOTS / f"{name}.png", compress_level=1)
    assert (faults, len(backgrounds)) == ([], 2)


def drawn(browser, module, view, *data):
    """A page on which `new view(main).show(...data)` has run, with no Airflow around it."""

    def serve(route):
        name = urlsplit(route.request.url).path.removeprefix("/airflow-torch/")
        route.fulfill(
            **{"body": "", "content_type": "text/javascript"}
            if name == "main.js"
            else {"path": _STATIC / name}
        )

    page = browser.new_page()
    page.route("**/airflow-torch/**", serve)
    page.goto("http://localhost/airflow-torch/index.html")
    page.evaluate(
        """async ([module, view, data]) =>
          new (await import(`./${module}`))[view](document.querySelector("main")).show(...data)""",
        [module, view, list(data)],
    )
    return page
