"""Installs what `make wheel` made, away from the checkout, and runs the demo on each install.

Usage: check.py PYTHON... Each names an environment whose torch and other packages are borrowed.
The wheel must record natively with no compiler. The source package and the git URL, which are
tried with the first environment, must build their own libraries.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2].absolute()
_PACKAGES = "import sys; print(*(p for p in sys.path if p.endswith('-packages')), sep='\\n')"
_TAG = "import sys; print('cp{}{}'.format(*sys.version_info))"


def call(*command: object, **options) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    require(done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def require(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"wheel-check: {problem}")


def newest(pattern: str) -> Path:
    found = list((ROOT / "dist").glob(pattern))
    require(bool(found), f"dist/ has no {pattern}. Run `make wheel` for that Python.")
    return max(found, key=os.path.getmtime)


def check(lender: str, requirement: object, compiles: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        programs, cache = Path(scratch, "env/bin"), Path(scratch, "cache")
        call(lender, "-m", "venv", "--without-pip", programs.parent)
        own = call(programs / "python", "-c", _PACKAGES)
        # .pth files are not followed from here, so an editable torchblame is not borrowed.
        Path(own, "borrowed.pth").write_text(call(lender, "-c", _PACKAGES))
        install = ["install", "--no-deps", "--ignore-installed", "--no-compile", requirement]
        call(programs / "python", "-m", "pip", *install)

        path = os.pathsep.join([str(programs), *[os.environ["PATH"]] * compiles])
        settings = {"TORCHBLAME_CACHE": str(cache), "TORCHBLAME_RECORDER": "native"}
        # The temporary folder may hold a second cache.
        away = {
            "cwd": scratch,
            "env": {"PATH": path, "HOME": scratch, "TMPDIR": scratch} | settings,
        }
        call(programs / "torchblame", "demo", "--out", "out", **away)
        report = json.loads(call(programs / "torchblame", "report", "--json", "out", **away))
        require(report["recorder"] == "native", f"the recorder was {report['recorder']}")
        require(report["lines"][0]["file"].startswith(own), "the demo was not the installed one")
        require(any(row["backward_ms"] for row in report["modules"]), "no module was seen")
        require(len(report["findings"]) >= 2, "the demo's faults were not found")
        require(
            cache.exists() == compiles, f"expected {'a' if compiles else 'no'} build in {cache}"
        )
        torch = call(programs / "python", "-c", "import torch; print(torch.__version__)", **away)
    name = requirement.name if isinstance(requirement, Path) else requirement
    print(
        f"ok  torch {torch:<14} {'built here ' if compiles else 'no compiler'}  {name}", flush=True
    )


def main(lenders: list[str]) -> None:
    for lender in lenders:
        check(lender, newest(f"*-{call(lender, '-c', _TAG)}-manylinux*.whl"), compiles=False)
    check(lenders[0], newest("*.tar.gz"), compiles=True)
    check(lenders[0], f"git+{ROOT.as_uri()}", compiles=True)


if __name__ == "__main__":
    main(sys.argv[1:] or [sys.executable])
