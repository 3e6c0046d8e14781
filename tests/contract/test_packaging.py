"""The package works when it is installed away from the checkout."""

import os
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from harness import ROOT

import torchblame
from torchblame.record.observers.native import prebuilt


@pytest.fixture(params=["wheel", "git"])
def requirement(request, project):
    if request.param == "git":
        if subprocess.run(["git", "-C", ROOT, "rev-parse"], capture_output=True).returncode:
            pytest.skip("not a git checkout")
        return f"git+{ROOT.as_uri()}"
    project.python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", ROOT)
    [wheel] = (project.folder / "dist").iterdir()
    names = zipfile.ZipFile(wheel).namelist()
    assert "torchblame/py.typed" in names
    assert "torchblame/record/observers/native/csrc/core/core.cpp" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)
    return wheel


def test_an_installed_copy_runs_the_demo_natively(project, requirement):
    project.python("-m", "venv", "--without-pip", "env")
    python = project.folder / "env/bin/python"
    own = project.call(python, "-c", "import site; print(site.getsitepackages()[0])").stdout.strip()
    # Borrows torch and the rest, but not the checkout: .pth files are not followed from here.
    project.write("\n".join(site.getsitepackages()), os.path.join(own, "borrowed.pth"))
    install = ["install", "--no-deps", "--no-build-isolation", "--ignore-installed", requirement]
    project.call(python, "-m", "pip", *install)

    assert own in project.call(python, "-c", "import torchblame; print(torchblame)").stdout
    project.call(project.folder / "env/bin/torchblame", "demo", "--out", "out")
    report = project.report()
    assert report["recorder"] == "native"
    assert report["lines"][0]["file"].startswith(own)
    assert len(report["findings"]) >= 2


def test_a_wheel_carries_libraries_where_the_loader_looks(project):
    (project.folder / "libraries").mkdir()
    project.write("", "libraries/core-key-sum.so")
    build = [
        "-m",
        "hatchling",
        "build",
        "--target",
        "wheel",
        "--directory",
        project.folder / "dist",
    ]
    environment = os.environ | {"TORCHBLAME_PREBUILT": str(project.folder / "libraries")}
    subprocess.run([sys.executable, *build], cwd=ROOT, env=environment, check=True)
    [wheel] = (project.folder / "dist").iterdir()
    assert "-cp{0}{1}-cp{0}{1}-".format(*sys.version_info) in wheel.name
    place = prebuilt.FOLDER.relative_to(Path(torchblame.__file__).parents[1])
    assert f"{place}/core-key-sum.so" in zipfile.ZipFile(wheel).namelist()
