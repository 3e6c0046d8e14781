"""Building, caching and distrusting the native observer."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import TORCHBLAME

from torchblame.record.observers.native import cache
from torchblame.record.observers.native.build import built_libraries
from torchblame.record.observers.native.compiler import NativeUnavailable, compile_into

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the observer needs Linux")


def test_eight_processes_mend_a_corrupt_cache_with_one_build(project):
    folder = project.folder / "cache"
    folder.mkdir()
    core, bridge = built_libraries()
    (folder / core.name).write_bytes(core.read_bytes()[:5000])
    shutil.copy(bridge, folder)
    log = project.folder / "compiler.log"
    compiler = project.write(f'#!/bin/sh\necho run >>{log}\nexec g++ -Werror "$@"\n', "compiler")
    compiler.chmod(0o755)
    environment = project.environment({"TORCHBLAME_CACHE": str(folder), "CXX": str(compiler)})
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    jobs = [subprocess.Popen([*TORCHBLAME, "doctor"], text=True, **options) for _ in range(8)]
    outputs = [job.communicate(timeout=600)[0] for job in jobs]
    assert all("recorder   native" in output for output in outputs), outputs
    assert sum("building the native observer" in output for output in outputs) == 1
    assert log.read_text() == "run\n"


def test_it_builds_on_a_distributions_own_python(project):
    version = "{}.{}".format(*sys.version_info)
    python = Path(f"/usr/bin/python{version}")
    if not python.exists() or not Path(f"/usr/include/python{version}/Python.h").exists():
        pytest.skip("needs the system's Python of this version, with its headers")
    borrowed = [path for path in sys.path if not path.startswith(sysconfig.get_path("stdlib"))]
    environment = {
        "PYTHONPATH": os.pathsep.join(borrowed),
        "TORCHBLAME_CACHE": str(project.folder / "cache"),
        "TORCHBLAME_CXXFLAGS": "-Werror -O0",
    }
    command = [python, "-m", "torchblame", "doctor"]
    done = subprocess.run(
        command, env=project.environment(environment), capture_output=True, text=True, timeout=600
    )
    assert "recorder   native" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("knows_cpp20", [True, False])
def test_a_failed_build_blames_the_standard_only_if_the_compiler_lacks_it(project, knows_cpp20):
    script = f"#!/bin/sh\ncase $* in *-fsyntax-only*) exit {int(not knows_cpp20)};; esac\nexit 1\n"
    compiler = project.write(script, "compiler")
    compiler.chmod(0o755)
    with pytest.raises(NativeUnavailable) as raised:
        compile_into(project.folder, "key", "core", [str(compiler)], [])
    assert ("C++20" in raised.value.message) != knows_cpp20


def test_a_read_only_cache_needs_no_compiler(project):
    folder = project.folder / "cache"
    folder.mkdir()
    for library in built_libraries():
        shutil.copy(library, folder)
    folder.chmod(0o555)
    environment = {"TORCHBLAME_CACHE": str(folder), "CXX": "no-such-compiler", "HOME": "/dev/null"}
    assert project.record("import torch; torch.ones(1)", env=environment)["recorder"] == "native"
    assert len(list(folder.iterdir())) == 2


def test_doctor_explains_a_failed_build_and_native_does_not_fall_back(project):
    compiler = project.write("#!/bin/sh\necho 'x.h:1: error: planted' >&2\nexit 1\n", "compiler")
    compiler.chmod(0o755)
    environment = {"TORCHBLAME_CACHE": "cache", "CXX": str(compiler), "TMPDIR": str(project.folder)}
    output = project.torchblame("doctor", env=environment).stdout
    assert "recorder   portable" in output
    assert "x.h:1: error: planted" in output

    project.write("import torch; print('ran')")
    done = project.torchblame("run", "--recorder", "native", "train.py", env=environment, status=2)
    assert "planted" in done.stderr
    assert "Traceback" not in done.stderr
    assert done.stdout == ""


@pytest.fixture
def cached(tmp_path):
    (tmp_path / "cache").mkdir(mode=0o755)
    library = tmp_path / "cache" / cache.library_name("key", b"code")
    library.write_bytes(b"code")
    assert cache.find_library(library.parent, "key") == library
    return library


@pytest.mark.parametrize("place", [Path, lambda path: path.parent, lambda path: path.parents[1]])
def test_a_library_that_others_could_write_is_not_loaded(cached, place):
    place(cached).chmod(0o777)
    assert cache.find_library(cached.parent, "key") is None


def test_another_users_library_is_not_loaded(cached):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(cached, 12345, -1)
    assert cache.find_library(cached.parent, "key") is None
