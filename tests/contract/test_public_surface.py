"""What has been released keeps working. `fixtures/public-surface.txt` only ever grows."""

import inspect
import re

import click
import pytest
from harness import ROOT, strict_json

import torchblame
from torchblame import cli

FIXTURES = ROOT / "tests/fixtures"
FORMAT_1 = FIXTURES / "format-1"


def assert_pinned(section, offered):
    lines = (FIXTURES / "public-surface.txt").read_text().splitlines()
    pinned = {line.partition(" ")[2] for line in lines if line.startswith(f"{section} ")}
    assert pinned - set(offered) == set(), "released names have gone"
    assert set(offered) - pinned == set(), "new public names: pin them, or make them private"


def members(name, thing):
    yield name
    if callable(thing) and thing is not torchblame.TorchblameError and not name.endswith("()"):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            position = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}:"
            yield f"{name}({position}{parameter.name})"
    for attribute, value in vars(thing).items() if isinstance(thing, type) else ():
        if not attribute.startswith("_") and (callable(value) or isinstance(value, property)):
            yield from members(f"{name}.{attribute}", value)


def python_names():
    things = {name: getattr(torchblame, name) for name in torchblame.__all__}
    things["region()"] = type(torchblame.region("x"))
    things["region().start()"] = type(torchblame.region("x").start())
    return [member for name, thing in things.items() for member in members(name, thing)]


def adapter_names():
    pytest.importorskip("lightning")
    from torchblame.integrations.lightning import BlameProfiler

    return [f"BlameProfiler({name})" for name in inspect.signature(BlameProfiler).parameters]


def flags():
    commands = (cli._torchblame.get_command(None, verb) for verb in cli.VERBS)
    return [
        f"{command.name} {flag}"
        for command in commands
        for option in command.params
        if isinstance(option, click.Option) and not option.hidden
        for flag in option.opts
    ]


def keys(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            inner = f"{path}.{'DEVICE' if path == '.memory' else key}"
            yield inner
            yield from keys(item, inner)


def test_python_names_and_arguments():
    assert_pinned("python", python_names())


def test_the_lightning_adapters_arguments():
    assert_pinned("adapter", adapter_names())


def test_verbs_and_flags():
    assert_pinned("flag", flags())


def test_json_keys(project):
    assert_pinned("report", list(keys(project.report(path=FORMAT_1))))
    diff = project.torchblame("diff", FORMAT_1, FORMAT_1, "--json").stdout
    assert_pinned("diff", list(keys(strict_json(diff))))


def test_json_keys_of_a_gpu_job(project, corpus):
    report = project.report(path=corpus / "dlrm_8rank_nccl")
    assert_pinned("gpu", list(keys({key: report[key] for key in ("device", "kernels", "ranks")})))


@pytest.mark.parametrize("fixture", ["format-1", "format-2"])
def test_a_recording_of_each_format_opens_whole(project, fixture):
    report = project.report(path=FIXTURES / fixture)
    report.source = torchblame.load(FIXTURES / fixture).sources["/project/train.py"]
    assert report["complete"]
    assert (report["steps"]["seen"], report["steps"]["recorded"]) == (9, 5)
    assert report.line("model")["ops"] == 15
    assert report.line("model")["backward_ms"] > 0
    assert report.line("load")["process"] == "worker"
    assert report.line("leak")["growth_bytes"] == 2**20
    assert report.module("0")["calls"] == report.named("regions", "model")["calls"] == 5
    assert report.named("ops", "aten::addmm")["flops"] == 5 * 2 * 256 * 4096
    assert report["memory"]["cpu"]["parameters_bytes"] == 4 * 257 * 4096


def test_every_message_id_is_documented():
    calls = r"(?:Error|Notice|note|warn|__init__)\(\s*\"([a-z]+(?:-[a-z]+)+)\","
    printed = r"(?:warning|error) \[([a-z-]+)\]"
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    used = {*re.findall(calls, source), *re.findall(printed, source)}
    documented = set(re.findall(r"^\| `(.+?)`", (ROOT / "docs/messages.md").read_text(), re.M))
    assert len(used) > 50
    assert used - documented == set()
    assert {id for id in documented if id not in source} == set()
