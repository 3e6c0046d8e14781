import pytest
from click.testing import CliRunner
from harness import strict_json
from scenes import training

from torchblame.cli.report import command

LINE_KEYS = """file line function source process thread op_ms backward_ms python_ms total_ms
inclusive_ms device_ms device_backward_ms ops alloc_bytes peak_bytes growth_bytes modules callers
max_ms max_rank"""


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return training().save(tmp_path_factory.mktemp("recording"))


def report(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)))


def test_the_json_has_the_promised_keys_and_null_for_what_was_not_measured(recording):
    found = strict_json(report(recording, "--json").stdout)
    assert (found["schema"], found["recorder"], found["complete"]) == (1, "native", True)
    assert {"seen": 2, "recorded": 2, "median_ms": 20, "recorded_ms": 40}.items() <= found[
        "steps"
    ].items()
    assert found["phases"][0] == {"name": "backward", "total_ms": 20, "device_ms": None}
    top = found["lines"][0]
    assert set(LINE_KEYS.split()) <= set(top)
    assert (top["line"], top["op_ms"], top["backward_ms"], top["ops"]) == (4, 12, 20, 4)
    assert top["device_ms"] is top["alloc_bytes"] is top["max_ms"] is found["memory"] is None
    root = {"root": "Net", "path": "", "calls": 2, "forward_ms": 12, "backward_ms": 20}
    assert root.items() <= found["modules"][0].items()
    [mm] = [op for op in found["ops"] if op["name"] == "aten::mm"]
    assert (mm["calls"], mm["shapes"], mm["flops"], mm["lines"][0]["line"]) == (4, None, None, 4)
    assert found["regions"] == [{"name": "Optimizer.step#SGD.step", "calls": 2, "total_ms": 4}]


def test_by_adds_groups_to_the_json(recording):
    groups = strict_json(report(recording, "--json", "--by", "phase,module").stdout)["groups"]
    found = {(row["phase"], row["path"]): row["total_ms"] for row in groups}
    assert found["backward", "layers.1"] == 10
    assert sum(found.values()) == 40


def test_top_limits_each_table(recording):
    assert "2 more lines" in report(recording, "--top", 1).stdout
    assert "more line" not in report(recording, "--top", 0).stdout


@pytest.mark.parametrize("keys", ["lines", "op,", "kernel,stack"])
def test_a_wrong_grouping_is_refused(recording, keys):
    assert report(recording, "--by", keys).exception.id == "bad-grouping"


def test_reporting_never_imports_torch(recording, project):
    done = project.python("-X", "importtime", "-m", "torchblame", "report", recording)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "polars" in imported
    assert "torch" not in imported
    assert "train.py:4" in done.stdout
