import os
from pathlib import Path

import pytest
from harness import Project

RECORDERS = os.environ.get("TORCHBLAME_TEST_RECORDERS", "native,portable").split(",")


@pytest.fixture(scope="module", params=RECORDERS)
def recorder(request):
    return request.param


@pytest.fixture(scope="module")
def record_once(tmp_path_factory, recorder):
    """For module-scoped fixtures, so that many tests share one run on each recorder."""

    def record(source, *flags, **options):
        return Project(tmp_path_factory.mktemp("run"), recorder).record(source, *flags, **options)

    return record


@pytest.fixture
def project(tmp_path):
    """A folder to run programs in, on the native recorder."""
    return Project(tmp_path, "native")


@pytest.fixture
def either(tmp_path, recorder):
    """The same, once for each recorder."""
    return Project(tmp_path, recorder)


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("TORCHBLAME_TRACE_CORPUS")
    if not folder:
        pytest.skip("TORCHBLAME_TRACE_CORPUS is not set")
    return Path(folder)
