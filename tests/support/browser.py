"""A real browser, which may load nothing but the page."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest


@contextlib.contextmanager
def opened(file):
    from playwright.sync_api import sync_playwright

    program = os.environ.get("VDM_TEST_BROWSER") or shutil.which("chromium")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=program, args=quiet)
        page, surprises, address = browser.new_page(offline=True), [], Path(file).as_uri()
        page.on("pageerror", surprises.append)
        page.on("console", lambda message: surprises.append(message.text))
        page.on("request", lambda x: x.url.startswith((address, "data:")) or surprises.append(x))
        page.goto(address)
        yield page
        browser.close()
    assert not surprises
