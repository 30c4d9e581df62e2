"""The Chromium on PATH, headless and offline."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from dandyroll_harness.tools import node_module

DESKTOP, PHONE = {"width": 1100, "height": 760}, {"width": 375, "height": 740}
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not path:
        assert not os.environ.get("CI"), "no Chromium on PATH"
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_QUIET) as browser:
        yield browser


def open_page(browser, file, viewport=DESKTOP):
    """The page, with what it fetched in `.fetched` and what the console said in `.complaints`."""
    page = browser.new_page(viewport=viewport, offline=True)
    page.fetched, page.complaints = [], []
    page.on("request", lambda request: page.fetched.append(request.url))
    page.on("console", lambda message: page.complaints.append(message.text))
    page.goto(file.as_uri())
    return page


def barriers(page):
    """What axe-core finds against WCAG 2.2 AA, with every folded part opened."""
    page.evaluate((node_module("axe-core") / "axe.min.js").read_text())
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    levels = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"]
    found = page.evaluate("runOnly => axe.run({runOnly, preload: false, resultTypes: ['violations']})", levels)
    assert found["passes"]
    return [(rule["id"], node["html"][:150]) for rule in found["violations"] for node in rule["nodes"][:3]]
