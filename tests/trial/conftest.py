import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def namespaces():
    """Asks util-linux, so that a fault of ours is not taken for the machine's."""
    command = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"]
    if not shutil.which("unshare") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this machine forbids user namespaces")
