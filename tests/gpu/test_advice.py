"""The examples of findings that need a GPU, as they are and fixed."""

import pytest
from harness import ROOT, Project, line_of

import torchblame

EXAMPLES = sorted((ROOT / "examples/findings/gpu").glob("*.py"))
EACH_EXAMPLE = """
    import pathlib, runpy, sys
    import torch, torchblame

    for path in sys.argv[1:]:
        for flags in ([], ["--fixed"]):
            sys.argv = [path, *flags]
            torch.set_float32_matmul_precision("highest")
            with torchblame.profile(out=pathlib.Path(path).stem + "".join(flags)):
                runpy.run_path(path, run_name="__main__")
                torch.cuda.synchronize()
"""
WORDS = {"blocking-copies": "non_blocking=True", "float32-products": "matmul_precision"}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory, simulator):
    project = Project(tmp_path_factory.mktemp("advice"), "native")
    project.python(project.write(EACH_EXAMPLE), *EXAMPLES)
    return project.folder


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda path: path.stem)
def test_the_fault_is_found_on_its_line_and_gone_once_fixed(recordings, script):
    rule, findings = (
        script.stem.replace("_", "-"),
        torchblame.load(recordings / script.stem).findings,
    )
    [found] = findings.filter(id=rule).to_dicts()
    assert found["line"] == line_of(script.read_text(), "planted")
    assert WORDS[rule] in found["fix"]
    assert "host-sync" not in findings["id"]
    assert rule not in torchblame.load(recordings / f"{script.stem}--fixed").findings["id"]
