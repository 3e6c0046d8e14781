import os
from pathlib import Path

import pytest
from harness import Project

RECORDERS = os.environ.get("TORCHBLAME_TEST_RECORDERS", "native,portable").split(",")
# These take longest. They start first, so that parallel workers end together.
LONGEST = (
    "integrations/",
    "record/compile/",
    "record/launch/",
    "trial/test_try.py",
    "analysis/findings/test_planted_findings.py",
    "analysis/ranks/test_ranks.py",
    "record/",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the files of most tests
    config.addinivalue_line(
        "markers",
        "preloaded(*recorders): fork programs from one import of torch (support/fork_server.py), "
        "on every recorder, on those named, or with False on none",
    )


def pytest_collection_modifyitems(items):
    def place(item):
        name = item.nodeid.removeprefix("tests/")
        return [not name.startswith(start) for start in LONGEST]

    items.sort(key=place)


def project_in(folder, recorder, request):
    marker = request.node.get_closest_marker("preloaded")
    return Project(folder, recorder, marker is not None and recorder in (marker.args or [recorder]))


@pytest.fixture(scope="module", params=RECORDERS)
def recorder(request):
    return request.param


@pytest.fixture(scope="module")
def record_once(request, tmp_path_factory, recorder):
    """For module-scoped fixtures, so that many tests share one run on each recorder."""

    def record(source, *flags, **options):
        project = project_in(tmp_path_factory.mktemp("run"), recorder, request)
        return project.record(source, *flags, **options)

    return record


@pytest.fixture
def project(request, tmp_path):
    """A folder to run programs in, on the native recorder."""
    return project_in(tmp_path, "native", request)


@pytest.fixture
def either(request, tmp_path, recorder):
    """The same, once for each recorder."""
    return project_in(tmp_path, recorder, request)


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("TORCHBLAME_TRACE_CORPUS")
    if not folder:
        pytest.skip("TORCHBLAME_TRACE_CORPUS is not set")
    return Path(folder)
