"""`torchblame diff`: matching, noise, the gate and its views."""

import random
from pathlib import Path

import pytest
from harness import line_of, strict_json
from kineto_events import call, kernel, launch, op, step, write
from scenes import Scene, ns

import torchblame
from torchblame.analysis.diff import compare, judge
from torchblame.report.terminal import console
from torchblame.report.terminal import diff as view

SOURCE = "import torch\n\nload(a)\nhidden = first(x)\noutput = second(hidden)\n"


def scene(costs, source=SOURCE, file="train.py", steps=6, speed=None, queued=0, probe=None, **meta):
    """`costs` has the milliseconds of each line, by its text. `speed` scales each step."""
    built, now = Scene(**meta), 0
    built.texts[file] = source
    lines = [line.strip() for line in source.split("\n")]
    for _ in range(steps):
        start, factor = now, speed() if speed else 1
        for text, ms in costs.items():
            length = ms * factor * (1 + queued)
            built.op("aten::mm", now, now + length, f"{file}:{lines.index(text) + 1}:forward")
            now += length
        built.step(start, now)
        running = (now - start) / (1 + queued)
        built.rows["step_cpu"].append((ns(now), ns(running), ns(running * queued)))
        if probe:
            built.rows["speed_probes"].append((ns(now), ns(0.01 * probe(factor))))
    return built


COSTS = {"load(a)": 2, "hidden = first(x)": 10, "output = second(hidden)": 8}


def diff_of(after, before=None):
    return compare((before or scene(COSTS)).run(), after.run())


def changes(diff):
    rows = diff.lines.filter("significant").to_dicts()
    return [(row["line"], row["status"], round(row["delta_ms"], 2)) for row in rows]


@pytest.mark.parametrize("file", ["train.py", "renamed.py", "elsewhere/train.py"])
def test_inserting_indenting_moving_and_renaming_change_nothing(file):
    source = "# new\n" * 3 + SOURCE.replace("hidden = ", "with autocast():\n    hidden = ")
    diff = diff_of(scene(COSTS, source, file))
    assert diff.lines["file", "line", "before_line", "status", "delta_ms"].rows() == [
        (file, 8, 4, None, 0),
        (file, 9, 5, None, 0),
        (file, 6, 3, None, 0),
    ]
    assert diff.step.significant is False


def test_reordered_lines_keep_their_identity():
    source = "output = second(hidden)\nhidden = first(x)\nload(a)\nimport torch\n"
    assert set(diff_of(scene(COSTS, source)).lines["status", "delta_ms"].rows()) == {(None, 0)}


def test_added_removed_and_edited_lines():
    source = "import torch\n\nhidden = first(x, wide=True)\noutput = second(hidden)\nsave()\n"
    costs = {"hidden = first(x, wide=True)": 15, "output = second(hidden)": 8, "save()": 3}
    diff = diff_of(scene(costs, source))
    assert changes(diff) == [(3, "edited", 5), (5, "added", 3), (3, "removed", -2)]
    shown = console.render(view.sections(diff, 80))
    for line in ("- hidden = first(x)", "+ hidden = first(x, wide=True)", "+ save()", "- load(a)"):
        assert line in shown
    assert "30.0% more time; the largest change is train.py:3 (+5 ms)" in diff.verdict


def test_a_line_that_only_now_runs_is_not_added():
    assert changes(diff_of(scene(COSTS | {"import torch": 4}))) == [(1, None, 4)]


def test_files_of_one_name_are_not_confused():
    def two(root, first_ms):
        built = Scene()
        for start in range(0, 120, 30):
            for folder, begin, ms in (("a", 0, first_ms), ("b", 20, 5)):
                file = f"{root}/{folder}/model.py"
                built.texts[file] = "run()\n"
                built.op("aten::mm", start + begin, start + begin + ms, f"{file}:1:forward")
            built.step(start, start + 30)
        return built

    top = diff_of(two("new", 15), two("old", 10)).lines.drop_nulls("file").row(0, named=True)
    assert (top["before_file"], top["file"], top["delta_ms"]) == (
        "old/a/model.py",
        "new/a/model.py",
        5,
    )


def noisy(seed, costs):
    chance = random.Random(seed)

    def speed():
        return chance.gauss(1, 0.04) * (3 if chance.random() < 0.08 else 1)

    return scene(costs, steps=30, speed=speed).run()


def test_noise_passes_the_gate_and_a_fifth_more_fails_it():
    runs = [noisy(seed, COSTS) for seed in range(5)]
    assert not any(judge(compare(a, b), 0.05).fails for a in runs for b in runs)
    slower = noisy(9, COSTS | {"load(a)": 6})
    for run in runs:
        diff = compare(run, slower)
        assert diff.step.exceeds(0.05)
        assert not diff.step.exceeds(0.3)
        assert diff.lines["source"][0] == "load(a)"


def times(factor):
    return {text: ms * factor for text, ms in COSTS.items()}


@pytest.mark.parametrize("factor", [1.1, 13])
def test_the_same_source_and_operators_done_slower_fail(factor):
    diff = diff_of(scene(times(factor)))
    assert diff.step.change == pytest.approx(factor - 1)
    fails, message = judge(diff, 0.05)
    assert fails
    assert "train.py:4" in message


def test_waiting_for_a_core_is_in_the_figures_and_in_the_noise():
    after = scene(COSTS, queued=2)
    diff = diff_of(after)
    assert diff.step.after_ms == diff.total.after_ms == after.run().summary.median_ms == 60
    assert diff.lines["after_ms"].to_list() == [30, 24, 6]
    assert changes(diff) == []
    assert diff.warnings["id"].to_list() == ["machine-busy"]
    fails, message = judge(diff, 0.05)
    assert not fails
    assert "[too-noisy]" in message


@pytest.mark.parametrize(
    ("before", "factor", "after"), [(0, 13, 2), (2, 13, 0), (2, 1.5, 2), (0, 1, 12)]
)
def test_a_busy_machine_lets_no_gross_slowdown_pass(before, factor, after):
    diff = diff_of(scene(times(factor), queued=after), scene(COSTS, queued=before))
    assert judge(diff, 0.05).fails


def with_rival(costs, shared_steps):
    """A neighbour on the physical core halves the speed, though the loop never waits for it."""
    speeds = iter([2] * shared_steps + [1] * 30)
    return scene(costs, steps=30, speed=speeds.__next__, probe=lambda factor: factor**0.7)


@pytest.mark.parametrize(
    ("factor", "shared_steps", "fails"),
    [(1, 30, False), (1, 20, False), (1, 8, False), (1.2, 0, True), (13, 30, True)],
)
def test_a_slower_core_widens_the_noise(factor, shared_steps, fails):
    diff = diff_of(with_rival(times(factor), shared_steps), with_rival(COSTS, 0))
    assert diff.step.after_ms == pytest.approx(20 * factor * (1 + (shared_steps > 15)))
    assert judge(diff, 0.05).fails == fails


def test_a_slower_core_does_not_excuse_sleep():
    after = with_rival(COSTS, 30)
    after.rows["step_cpu"] = [(time, ns(1), 0) for time, *_ in after.rows["step_cpu"]]
    assert judge(diff_of(after, with_rival(COSTS, 0)), 0.05).fails


@pytest.mark.parametrize(("slow_steps", "factor"), [(6, 13), (15, 13), (24, 13), (20, 2), (12, 2)])
def test_a_slowdown_in_part_of_the_run_fails(slow_steps, factor):
    speeds = iter([1] * (30 - slow_steps) + [factor] * slow_steps)
    after = scene(COSTS, steps=30, speed=speeds.__next__)
    assert judge(diff_of(after, scene(COSTS, steps=30)), 0.05).fails


def with_pauses(pause_ms, every):
    built, now = Scene(), 0
    for index in range(120):
        now += pause_ms * (index % every == every - 1)
        built.step(now, now + 10, observed=0, recorded=0)
        now += 10
    return built


@pytest.mark.parametrize(
    ("before", "after", "every"), [(500, 1500, 20), (500, 560, 20), (0, 400, 60)]
)
def test_time_between_steps_fails_the_gate(before, after, every):
    diff = diff_of(with_pauses(after, every), with_pauses(before, every))
    assert diff.step.change == 0
    assert (diff.total.before_ms, diff.total.after_ms) == pytest.approx(
        (10 + before / every, 10 + after / every)
    )
    assert judge(diff, 0.05).fails
    assert diff.verdict.startswith("After warm-up the run takes")


def test_one_short_stall_does_not():
    assert not judge(diff_of(with_pauses(150, 100), with_pauses(0, 100)), 0.05).fails


def test_unless_the_program_brought_its_own_rivals():
    assert diff_of(scene(COSTS, queued=2, loaders=[{"num_workers": 32}])).step.exceeds(0.05)


def test_recorded_steps_are_not_compared_with_unrecorded_ones():
    longer = scene(COSTS)
    for start in range(120, 420, 15):
        longer.step(start, start + 15, observed=0, recorded=0)
    assert diff_of(longer).step.change == 0


def test_too_few_steps_go_by_size_alone():
    diff = diff_of(scene(COSTS | {"load(a)": 6}, steps=1))
    assert diff.step.significant is None
    assert diff.step.exceeds(0.05)
    assert "few-steps" in diff.warnings["id"]


@pytest.mark.parametrize(
    ("key", "before", "after", "id"),
    [
        ("cpu", "EPYC", "Xeon", "hardware-differs"),
        ("devices", {"cuda:0": "A100"}, {"cuda:0": "H100"}, "hardware-differs"),
        ("recorder", "native", "portable", "recorder-differs"),
        ("torch_threads", 1, 8, "threads-differ"),
        ("versions", {"torch": "2.4.0"}, {"torch": "2.5.0"}, "torch-differs"),
        ("error", None, "ValueError", "incomplete"),
    ],
)
def test_other_differences_are_warned_of(key, before, after, id):
    diff = diff_of(scene(COSTS, **{key: after}), scene(COSTS, **{key: before}))
    assert diff.warnings["id"].to_list() == [id]


def gpu_trace(path, function, kernel_us, rank=0):
    events = []
    for n in range(4):
        start = n * (kernel_us + 10)
        events += [step(n, start, kernel_us + 10), call(function, start + 1, 50)]
        events += [op("aten::mm", start + 2, 20), launch(n, start + 3)]
        events.append(kernel("gemm", n, start + 9, kernel_us))
    return write(path, events, distributedInfo={"rank": rank, "world_size": 2})


def test_traces_of_several_ranks_match_by_function_and_compare_gpu_time(tmp_path):
    for rank in (0, 1):
        gpu_trace(tmp_path / "a" / f"{rank}.json", "old/net.py(7): forward", 1000, rank)
        gpu_trace(
            tmp_path / "b" / f"{rank}.json", "new/net.py(19): forward", 1200 + 200 * rank, rank
        )
    diff = compare(torchblame.load(tmp_path / "a"), torchblame.load(tmp_path / "b"))
    assert diff.measure == "device"
    assert changes(diff) == [(19, None, 0.3)]
    assert diff.kernels["name", "significant"].rows() == [("gemm", True)]
    assert diff.kernels["delta_ms"][0] == pytest.approx(0.3)
    assert diff.step.change == pytest.approx(0.3 / 1.01)


@pytest.mark.parametrize("case", ["rocm_gpu_only_mi210", "rocm_mi300_train_stack", "h100_bert"])
def test_a_real_trace_equals_itself(corpus, case):
    run = torchblame.load(next(corpus.glob(f"{case}*")))
    diff = compare(run, run)
    assert diff.step.change == 0
    for table in (diff.lines, diff.modules, diff.kernels):
        assert table["status"].count() == 0
        assert table["delta_ms"].abs().sum() < 1e-6
    assert max(map(len, console.render(view.sections(diff, 80)).splitlines())) <= 80


@pytest.mark.parametrize(
    ("arguments", "id"),
    [
        (["a", "a", "--fail-above", "0.05"], "bad-option"),
        (["a", "missing"], "no-such-path"),
        (["a", "empty"], "nothing-to-compare"),
    ],
)
def test_bad_input_exits_2_so_that_it_is_not_taken_for_a_regression(project, arguments, id):
    scene(COSTS).save(project.folder / "a")
    Scene().save(project.folder / "empty")
    done = project.torchblame("diff", *arguments, status=2)
    assert f"[{id}]" in done.stderr
    assert "Traceback" not in done.stderr


PROGRAM = """
    import time, torch

    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        time.sleep(0.04)  # unchanged
        model(torch.ones(8, 64)).sum().backward()
        # room
        optimizer.step()
"""


@pytest.mark.preloaded
def test_a_planted_slowdown_fails_the_gate_with_its_line_first(project):
    slower = "    # moved down\n" + PROGRAM.replace(
        "# room", "time.sleep(0.02), torch.empty(2**20)  # planted"
    )
    project.torchblame("run", "--out", "a", project.write(PROGRAM, "old/main.py"))
    project.torchblame("run", "--out", "b", project.write(slower))

    gate = ["--fail-above", "5%"]
    done = project.torchblame("diff", "a", "b", "--json", "--html", "diff.html", *gate, status=1)
    diff = strict_json(done.stdout)
    assert diff["step"]["significant"]
    assert 0.25 < diff["step"]["change"] < 0.75
    top = diff["lines"][0]
    assert (top["line"], top["status"]) == (line_of(project.source, "planted"), "added")
    assert 12 < top["delta_ms"] < 30
    [same] = [row for row in diff["lines"] if row["line"] == line_of(project.source, "unchanged")]
    assert (same["status"], same["before_line"]) == (None, same["line"] - 1)
    assert diff["memory"][0]["delta_bytes"] == pytest.approx(4 * 2**20, rel=0.05)
    assert "past the limit of 5%" in done.stderr
    assert "planted" in (project.folder / "diff.html").read_text()

    pauses = torchblame.load(project.folder / "a").pauses
    assert 0 < pauses.filter(cause="probe")["ms"].median() < 1
    if Path("/proc/self/schedstat").exists():
        assert pauses.filter(cause="running")["ms"].median() < 20

    assert "less time" in project.torchblame("diff", "b", "a", *gate).stdout
