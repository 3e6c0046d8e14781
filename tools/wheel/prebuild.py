"""Compiles a wheel's libraries: the core for the running Python, and a bridge for each torch.

Usage: prebuild.py OUT DOWNLOADS. CXX picks the compiler, and WHEEL_TORCH other minors of torch.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "src"))

from torchblame.record.observers.native import compiler, prebuilt

TORCH_MINORS = os.environ.get("WHEEL_TORCH", "2.13 2.14 2.15 2.16").split()
CXX11_ABI = True  # as all of torch's wheels from 2.7 on
_NEEDED = ("torch/include/", "torch/lib/libc10.so", "torch/lib/libtorch_cpu.so")


def fetch_torch(minor: str, downloads: Path) -> Path:
    """The headers and two libraries of that minor's newest release. Nothing is installed."""
    folder = downloads / f"torch-{minor}"
    if folder.exists():
        return folder
    downloads.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=downloads) as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
        # Images pin the torch that may be installed, which says nothing about the ones to serve.
        environment = os.environ | {"PIP_CONSTRAINT": os.devnull}
        subprocess.run([*pip, f"torch=={minor}.*"], env=environment, check=True)
        [wheel] = Path(scratch).glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(scratch, [n for n in archive.namelist() if n.startswith(_NEEDED)])
        Path(scratch, "torch").rename(folder)
    return folder


def main(out: Path, downloads: Path) -> None:
    compiler.check_platform()
    if os.environ.get("TORCHBLAME_CXXFLAGS"):
        sys.exit(
            "Unset TORCHBLAME_CXXFLAGS, or only users with the same flags could use the wheel."
        )
    command = [*compiler.find_compiler(), "-Werror", "-s"]
    out.mkdir(parents=True, exist_ok=True)
    for old in out.glob("*.so"):
        old.unlink()

    def build_core() -> None:
        compiler.compile_into(out, prebuilt.core_key(), "core", command, compiler.core_flags())

    def build_bridge(minor: str) -> None:
        flags = compiler.bridge_flags(fetch_torch(minor, downloads), CXX11_ABI)
        key = prebuilt.bridge_key(f"{minor}.0", CXX11_ABI)
        # A function that this torch lacks must fail here, and not on a user's machine.
        compiler.compile_into(out, key, "bridge", command, [*flags, "-Wl,--no-undefined"])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(build_core), *(pool.submit(build_bridge, m) for m in TORCH_MINORS)]
    for job in jobs:
        job.result()
    print(*sorted(path.name for path in out.glob("*.so")), sep="\n")


if __name__ == "__main__":
    try:
        main(*(Path(argument).absolute() for argument in sys.argv[1:]))
    except compiler.NativeUnavailable as problem:
        sys.exit(problem.details or problem.message)
