"""Generated programs print the same, and end the same way, with and without torchblame."""

import json
import os

import pytest
from generated_programs import FEATURES, generate
from harness import Project

from torchblame.store.reader import read_process

SEEDS = range(int(os.environ.get("TORCHBLAME_TEST_PROGRAMS", "20")))

# Each program runs in a forked child, so that torch is imported once, and ends as a script does.
DRIVER = """
import atexit, json, os, runpy, sys, threading, torch, torch._dynamo, torchblame
recorded, statuses = sys.argv[1] == "recorded", []
if recorded:
    with torchblame.profile("loads-the-observer"):
        pass
for seed in range(int(sys.argv[2])):
    if not os.fork():
        for stream, suffix in ((1, "out"), (2, "err")):
            os.dup2(os.open(f"{seed}.{suffix}", os.O_WRONLY | os.O_CREAT), stream)
        if recorded:
            torchblame.profile(f"{seed}.recording").start()
        sys.excepthook = lambda kind, error, _: print(kind.__name__, error)
        if seed >= 3:  # the interpreter's own shutdown takes most of a second
            try:
                runpy.run_path(f"{seed}.py", run_name="__main__")
                status = 0
            except SystemExit as stop:
                status = stop.code
            except BaseException as error:
                sys.excepthook(type(error), error, None)
                sys.last_value, status = error, 1
            threading._shutdown()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(status)
        runpy.run_path(f"{seed}.py", run_name="__main__")
        sys.exit()
    statuses.append(os.wait()[1])
print(json.dumps(statuses))
"""


def outcomes(project, how):
    for seed in SEEDS:
        project.write(generate(seed), f"{seed}.py")
    project.write(DRIVER, "driver.py")
    statuses = json.loads(project.python("driver.py", how, len(SEEDS)).stdout)
    return [
        (status, *((project.folder / f"{seed}.{end}").read_text() for end in ("out", "err")))
        for seed, status in zip(SEEDS, statuses, strict=True)
    ]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    found = outcomes(Project(tmp_path_factory.mktemp("plain"), "native"), "plain")
    assert all(out.count("0x") >= 16 for _, out, _ in found), "a program did not train"
    return found


def test_the_seeds_cover_every_feature():
    assert all(any(repr(name) in generate(seed) for seed in SEEDS) for name in FEATURES)


def test_programs_behave_the_same_and_are_recorded(plain, either):
    for seed, outcome in zip(SEEDS, outcomes(either, "recorded"), strict=True):
        assert outcome == plain[seed], generate(seed)
        if "SIGTERM" not in generate(seed):
            [folder] = (either.folder / f"{seed}.recording").glob("main-*")
            steps = read_process(folder).tables["steps"].to_pylist()
            assert sum(step["recorded"] for step in steps if step["stage"] == "train") >= 5, seed
