"""What the benchmarks share."""

import ctypes
import functools
import hashlib
import json
import platform
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
TORCHBLAME = [sys.executable, "-m", "torchblame"]


def print_table(title, header, rows):
    """As Markdown, ready for the docs."""
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), cwd=ROOT, capture_output=True, text=True, **options
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done


def remembered(name, measure):
    """A slow peer's figure, measured once on each machine. It must be what JSON can hold."""
    path = ROOT / "build" / "peers" / f"{platform.node()}-{name}.json"
    if path.exists():
        print(f"Reusing {path.relative_to(ROOT)}; delete it to measure again.", file=sys.stderr)
    else:
        figure = json.dumps(measure())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(figure)
    return json.loads(path.read_text())


@functools.cache
def probe():
    import torch

    source, torch_folder = Path(__file__).with_name("probe.cpp"), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library = ROOT / "build" / f"probe-{key}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}"
        flags = ["-O2", "-std=c++20", "-DNDEBUG", "-shared", "-fPIC", abi]
        torch_flags = [f"-I{torch_folder}/include", f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
        run("g++", *flags, source, *torch_flags, "-o", library)
    return ctypes.CDLL(str(library))
