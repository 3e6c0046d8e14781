import pytest
from browser import chromium, watched_page

from torchblame.report.html import write_html


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def shared_page(browser):
    with watched_page(browser) as opened:
        yield opened


@pytest.fixture
def page(shared_page):
    """Opening a page costs more than most tests do, so they share one."""
    size = shared_page.viewport_size
    yield shared_page
    shared_page.goto("about:blank")
    shared_page.set_viewport_size(size)


@pytest.fixture
def show(page, tmp_path):
    """Opens the report of a `Run`."""

    def opened(run, fragment=""):
        path = tmp_path / "report.html"
        write_html(run, path)
        page.goto(f"{path.as_uri()}#{fragment}")
        return page

    return opened
