"""The choice between a wheel's libraries and those built on this machine."""

import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchblame.record.observers.native import cache, compiler, library, observer, prebuilt
from torchblame.record.observers.native.build import built_libraries

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the observer needs Linux")

ABI = torch._C._GLIBCXX_USE_CXX11_ABI


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """As if a wheel for torch 2.98 were installed beside 2.98.1, with no compiler."""
    core, bridge = built_libraries()
    folder = tmp_path / "libraries"
    folder.mkdir()
    monkeypatch.setattr(prebuilt, "FOLDER", folder)
    carry(prebuilt.core_key(), core.read_bytes())
    carry(prebuilt.bridge_key("2.98.0", ABI), bridge.read_bytes())
    monkeypatch.setattr(torch, "__version__", "2.98.1")
    monkeypatch.setattr(cache, "cache_folders", lambda: [tmp_path / "cache"])
    monkeypatch.setenv("CXX", "no-such-compiler")
    return folder


def carry(key, content):
    for old in prebuilt.FOLDER.glob(f"{key}-*"):
        old.unlink()
    (prebuilt.FOLDER / cache.library_name(key, content)).write_bytes(content)


def refusal():
    with pytest.raises(compiler.NativeUnavailable) as raised:
        library.choose_libraries()
    assert "no-such-compiler" in raised.value.message  # it went on to build
    return raised.value.message


@pytest.mark.parametrize("version", ["2.98.0", "2.98.1+cpu", "2.98.3+cu132", "2.98.0.post100"])
def test_each_release_of_a_minor_needs_no_compiler(wheel, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    wheel.chmod(0o777)  # as a cluster's shared environment may be
    assert [path.parent for path in library.choose_libraries().values()] == [wheel, wheel]


@pytest.mark.parametrize("version", ["2.9.8", "2.99.0", "2.98.0a0+git1f2e", "2.98.0.dev20261201"])
def test_another_minor_or_a_nightly_is_built_for(wheel, monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert f"no bridge for torch {version} (it was built for the releases of 2.98)" in refusal()


def test_a_torch_with_the_other_string_layout_is_built_for(wheel, monkeypatch):
    monkeypatch.setattr(torch._C, "_GLIBCXX_USE_CXX11_ABI", not ABI)
    assert "no bridge" in refusal()


@pytest.mark.parametrize("edited", ["core/clock.h", "bridge/callback.h", "boundary.h"])
def test_a_library_older_than_its_sources_is_not_loaded(wheel, tmp_path, monkeypatch, edited):
    sources = shutil.copytree(compiler._SOURCES, tmp_path / "csrc")
    monkeypatch.setattr(compiler, "_SOURCES", sources)
    library.choose_libraries()
    with open(sources / edited, "a") as file:
        file.write("\n")
    refusal()


def test_a_damaged_library_is_not_loaded(wheel):
    [core] = wheel.glob("core-*")
    core.write_bytes(core.read_bytes()[:5000])
    refusal()


def test_a_core_that_misreads_frames_is_refused(wheel, monkeypatch):
    monkeypatch.setattr(library, "_reads_frames_rightly", lambda core: False)
    assert "the wheel's core misreads this Python's frames" in refusal()


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        (
            'const char* torchblame_self_check() { return "tensors"; }',
            "misreads this torch's tensors",
        ),
        ("void* gone(); void* torchblame_self_check() { return gone(); }", "does not load"),
    ],
)
def test_a_bridge_that_fails_its_check_gives_way(wheel, tmp_path, monkeypatch, source, fault):
    [good] = wheel.glob("bridge-*")
    built_here = shutil.copy(good, tmp_path / "built.so")
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "bad.so"]
    subprocess.run(command, input=source, text=True, check=True)
    carry(prebuilt.bridge_key("2.98.0", ABI), (tmp_path / "bad.so").read_bytes())
    assert f"the wheel's bridge {fault}" in refusal()

    monkeypatch.setattr(library, "built_libraries", lambda parts: [built_here for _ in parts])
    chosen = library.choose_libraries()
    assert (chosen["core"].parent, chosen["bridge"]) == (wheel, built_here)


def test_the_bridges_check_is_unseen_by_the_program(wheel):
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            seen.append(function)

    with (
        torch.autograd.profiler.profile(use_kineto=False) as profiler,
        torch.inference_mode(),
        Spy(),
    ):
        library.choose_libraries()
    assert seen == list(profiler.function_events) == []


def test_module_calls_are_noted_at_the_function_that_this_torch_calls():
    def first_call(source):
        return observer._first_call_in(compile(source, "module.py", "eval"))

    assert first_call("torch._C._get_tracing_state()") is torch._C._get_tracing_state
    assert first_call("torch._C._is_tracing()") is torch._C._is_tracing  # from torch 2.15
    with pytest.raises(RuntimeError, match="unknown way"):
        first_call("self.forward()")
