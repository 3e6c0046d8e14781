"""Opens pages in the system's Chromium, with nothing but local files to reach."""

import contextlib
import shutil

import pytest

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextlib.contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if path is None:
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*FLAGS, "--disable-gpu"])


@contextlib.contextmanager
def watched_page(browser, **options):
    """Fails at the end if the page logged an error, opened a dialog or asked for anything."""
    page = browser.new_page(viewport={"width": 1300, "height": 800}, offline=True, **options)
    page.set_default_timeout(60_000)
    problems = []
    page.on("console", lambda m: m.type in ("error", "warning") and problems.append(m.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.is_navigation_request() or problems.append(r.url))
    try:
        yield page
    finally:
        page.context.close()
    assert problems == []
