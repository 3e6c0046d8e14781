"""Fixes as edits, each checked by `git apply`."""

import ast
import subprocess

import pytest

from torchblame.trial.brief import Site
from torchblame.trial.changes import Argument, BeforeLoop, CompileModel
from torchblame.trial.patch import as_patch
from torchblame.trial.source import read_source


def site_of(path, function):
    calls = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Call))
    call = next(call for call in calls if ast.unparse(call.func).endswith(function))
    return Site(str(path), call.lineno, call.end_lineno, call.end_col_offset, None)


def workers(path):
    return Argument(site_of(path, "Loader"), "DataLoader", "num_workers", "2", 5)


def persistent(path):
    site = site_of(path, "Loader")
    return Argument(site, "DataLoader", "persistent_workers", "True", needs_positive="num_workers")


def fused(path):
    return Argument(site_of(path, "Adam"), "Adam", "fused", "True", replaces="foreach")


def threads(path):
    return Argument(site_of(path, "threads"), "torch.set_num_threads", None, "2", 0)


def freeze(path):
    return BeforeLoop([site_of(path, "step"), site_of(path, "train")], "gc.freeze()", "gc")


def compiled(path):
    return CompileModel(site_of(path, "model"))


@pytest.fixture
def patched(tmp_path):
    def apply(source, *changes, name="train.py"):
        read_source.cache_clear()
        (path := tmp_path / name).write_bytes(source if type(source) is bytes else source.encode())
        written = [change(path).write() for change in changes]
        if not (edits := [edit for change in written for edit in change.edits]):
            return written[0].text
        patch = as_patch(edits, ["a-fix"], tmp_path.resolve())
        subprocess.run(["git", "apply"], input=patch, cwd=tmp_path, check=True)
        return path.read_bytes() if type(source) is bytes else path.read_bytes().decode()

    return apply


@pytest.mark.parametrize(
    ("change", "before", "after"),
    [
        (workers, "DataLoader(d)  # é", "DataLoader(d, num_workers=2)  # é"),
        (workers, "é = DataLoader(é, num_workers = 0)\n", "é = DataLoader(é, num_workers = 2)\n"),
        (workers, "DataLoader(d, 8, 0, s, b, 0)\n", "DataLoader(d, 8, 0, s, b, 2)\n"),
        (workers, "DataLoader((d))\n", "DataLoader((d), num_workers=2)\n"),
        (workers, "DataLoader(d,)\n", "DataLoader(d, num_workers=2,)\n"),
        (workers, "DataLoader(\n d  # a, b)\n)\n", "DataLoader(\n d, num_workers=2  # a, b)\n)\n"),
        (
            workers,
            "DataLoader(\r\n\td,\r\n)\r\n",
            "DataLoader(\r\n\td,\r\n\tnum_workers=2,\r\n)\r\n",
        ),
        (workers, b"\xef\xbb\xbfDataLoader(d)\n", b"\xef\xbb\xbfDataLoader(d, num_workers=2)\n"),
        (
            workers,
            b"# coding: latin-1\nDataLoader('\xe9')\n",
            b"# coding: latin-1\nDataLoader('\xe9', num_workers=2)\n",
        ),
        (
            persistent,
            "DataLoader(d, num_workers=c.n)\n",
            "DataLoader(d, num_workers=c.n, persistent_workers=c.n > 0)\n",
        ),
        (fused, "optim.Adam(p, foreach=False, lr=1)\n", "optim.Adam(p, fused=True, lr=1)\n"),
        (threads, "torch.set_num_threads(8 * os.cpu_count())\n", "torch.set_num_threads(2)\n"),
        (
            freeze,
            '"""Doc."""\ndef train():\n  for x in d: step()\nfor e in r:\n  train()\n',
            '"""Doc."""\nimport gc\ndef train():\n  for x in d: step()\n'
            "gc.freeze()\nfor e in r:\n  train()\n",
        ),
        (
            compiled,
            "def f(model):\n  while 1:\n    model(x)\n",
            "def f(model):\n  model.compile()\n  while 1:\n    model(x)\n",
        ),
    ],
)
def test_an_edit_changes_nothing_else(patched, change, before, after):
    assert patched(before, change) == after


def test_two_fixes_share_a_call_in_a_file_with_an_odd_name(patched):
    after = patched("DataLoader(d)\n", workers, persistent, name='my "é" train.py')
    assert after == "DataLoader(d, num_workers=2, persistent_workers=True)\n"


@pytest.mark.parametrize(
    ("change", "source", "words"),
    [
        (workers, "DataLoader(d, num_workers=args.workers)", "takes it from `args.workers`"),
        (workers, "DataLoader(d, num_workers=int(os.environ['N']))", "from `int(os.environ['N'])`"),
        (workers, "DataLoader(d, **config['data'])", "its arguments from `**config['data']`"),
        (workers, "makeLoader(d)", "Pass `num_workers=2` to DataLoader."),
        (compiled, "for model in models:\n  model(x)", "For this model, add `model.compile()`"),
    ],
)
def test_a_setting_that_lives_elsewhere_is_put_in_words(patched, change, source, words):
    assert words in patched(source, change)
