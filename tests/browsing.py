"""Headless Chromium, for the HTML report. It is given no way to reach a network."""

import contextlib
from pathlib import Path

from support import need_tool

_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextlib.contextmanager
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=need_tool("chromium"), args=_FLAGS)
        with contextlib.closing(chromium):
            yield chromium


def open_report(tab, path):
    """Return once every plot is drawn, with a list that collects the page's errors and outward requests."""
    problems = []
    tab.on("pageerror", lambda error: problems.append(f"{error}\n{error.stack}"))
    tab.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    tab.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url)
    )
    tab.goto(Path(path).resolve().as_uri())
    tab.wait_for_selector("body[data-state]", state="attached")
    return problems
