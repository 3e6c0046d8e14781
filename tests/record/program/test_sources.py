"""A recording has the text that ran, and shows it to nobody new."""

import os

import pytest

import torchblame
from torchblame.record.program.sources import widest_mode

EDIT = """
for file in (__file__, helper.__file__):
    with open(file, "rb+") as source:
        text = source.read()
        source.seek(0)
        source.write(b"# a new first line\\n" + text)
"""
HELPER = "def work(x):\n    return x @ x  # work\n"


@pytest.mark.preloaded("portable")
def test_source_that_is_edited_at_the_start_or_has_a_strange_path_is_kept(either):
    folder = os.fsdecode(b"caf\xe9")
    either.write(HELPER, f"{folder}/helper.py")
    program = f"import sys\nsys.path.append({folder!a})\nimport helper\n{EDIT}\nimport torch\n"
    program += "helper.work(torch.ones(300, 300))  # call\n"
    report = either.record(program)
    texts = torchblame.load(either.out).sources
    assert texts[str(either.folder / "train.py")] == program
    [row] = [row for row in report["lines"] if row["function"] == "work"]
    assert (row["line"], row["source"].strip()) == (2, "return x @ x  # work")


def test_source_that_was_edited_before_the_profiler_started_is_left_out(project):
    project.write(HELPER, "helper.py")
    project.write(HELPER, "untouched.py")
    project.write(
        f"import helper, untouched, torch, torchblame\n{EDIT}\n"
        "with torchblame.profile('out'):\n"
        "    untouched.work(helper.work(torch.ones(300, 300)))\n"
    )
    project.python("train.py", env={"PYTHONDONTWRITEBYTECODE": ""})
    texts = torchblame.load(project.out).sources
    shown = [texts.get(str(project.folder / f"{name}.py")) for name in ("train", "helper")]
    assert shown == ["", ""]
    assert texts[str(project.folder / "untouched.py")] == HELPER


@pytest.mark.parametrize(
    ("mode", "same_group", "expected"),
    [(0o644, True, 0o777), (0o640, True, 0o770), (0o640, False, 0o700), (0o600, True, 0o700)],
)
def test_a_copy_is_no_more_readable_than_its_file(tmp_path, mode, same_group, expected):
    file = tmp_path / "site-packages" / "private.py"
    file.parent.mkdir()
    file.touch()
    file.chmod(mode)
    assert widest_mode(str(file), file.stat().st_gid + (not same_group)) == expected


def test_a_private_folder_keeps_the_users_file_private(tmp_path):
    tmp_path.chmod(0o700)
    (file := tmp_path / "train.py").touch()
    file.chmod(0o644)
    assert widest_mode(str(file), file.stat().st_gid) == 0o700
