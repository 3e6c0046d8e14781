import pytest
from browser import chromium, watched_page

from torchblame.report.html import write_html


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with watched_page(browser) as opened:
        yield opened


@pytest.fixture
def show(page, tmp_path):
    """Opens the report of a `Run`."""

    def opened(run, fragment=""):
        path = tmp_path / "report.html"
        write_html(run, path)
        page.goto(f"{path.as_uri()}#{fragment}")
        return page

    return opened
