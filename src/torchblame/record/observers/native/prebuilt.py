"""The libraries that a wheel carries: a core for its Python, a bridge for each minor of torch."""

import re
import sysconfig
from pathlib import Path

from torchblame.record.observers.native import cache
from torchblame.record.observers.native.compiler import fingerprint

FOLDER = Path(__file__).parent / "libraries"  # only in a wheel

# A nightly's or a vendor's version, such as 2.14.0a0+git1f2e, may be any commit of that minor.
_RELEASE = re.compile(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?")


def core_key() -> str:
    return f"core-{fingerprint('core', sysconfig.get_config_var('SOABI'))}"


def bridge_key(torch_version: str, cxx11_abi: bool) -> str | None:
    """The same for all of a minor's releases, whether for the CPU or for a GPU."""
    release = _RELEASE.fullmatch(torch_version)
    return f"bridge-{release[1]}-{fingerprint('bridge', cxx11_abi)}" if release else None


def find(key: str | None) -> Path | None:
    # Whoever can write here can change the package's Python too, so a shared install is trusted.
    return cache.find_library(FOLDER, key, trusted=True) if key else None


def torch_minors() -> list[str]:
    minors = {path.name.split("-")[1] for path in FOLDER.glob("bridge-*")}
    return sorted(minors, key=lambda minor: [*map(int, minor.split("."))])
