"""The rules' judgement, on literal recordings and on real GPU traces."""

import random

import pytest
from kineto_events import kernel, launch, op, step, write
from scenes import BACKWARD, Scene, ns, training, training_step
from screen_text import as_text

import torchblame
from torchblame.analysis.merge import merge
from torchblame.analysis.reduce import reduce
from torchblame.store.schema import SpanKind


def steps_of(scene, body, count=5, plain_ms=None):
    """`body(start, index)` fills a recorded step and returns its length."""
    now = 0
    for index in range(count):
        length = body(now, index)
        scene.step(now, now + length)
        now += length
    for _ in range(10 if plain_ms else 0):
        scene.step(now, now + plain_ms, observed=0, recorded=0)
        now += plain_ms
    return scene.run().findings


def timed(lengths, scene=None, queued=None):
    """Five recorded steps of 20 ms, and then unrecorded ones, numbered from 5."""
    scene, now = scene or training(5), 100
    for index, length in enumerate(lengths):
        scene.step(now, now + length, observed=0, recorded=0)
        now += length
        if queued:
            scene.rows["step_cpu"].append((ns(now), ns(length - queued[index]), ns(queued[index])))
    return scene.run().findings


def only(findings):
    [finding] = findings.to_dicts()
    return finding


def with_python(scene, lengths):
    def body(start, index):
        training_step(scene, start)
        scene.python(start + 20, start + 20 + lengths[index], "14")
        return 20 + lengths[index]

    return body


def test_a_plain_loop_has_none():
    run = training(8).run()
    assert run.findings.is_empty()
    assert "Findings" not in as_text(run)


def test_a_line_that_is_slow_in_every_step_is_hot():
    scene = Scene()
    found = only(steps_of(scene, with_python(scene, [10] * 5)))
    assert (found["id"], found["line"]) == ("python-hot-line", 14)
    assert found["saving_ms"] == pytest.approx(10, abs=0.1)
    assert found["message"] == f"{found['evidence']} {found['fix']}"


def test_a_line_that_stalled_twice_is_not():
    scene = Scene()
    assert steps_of(scene, with_python(scene, [1, 40, 1, 1, 30])).is_empty()


def test_a_busy_machine_changes_no_saving():
    scene = Scene()

    def body(start, _):
        scene.op("aten::mm", start, start + 60, "11")
        scene.python(start + 60, start + 90, "14")
        scene.rows["step_cpu"].append((ns(start + 90), ns(30), ns(60)))
        return 90

    found = only(steps_of(scene, body, count=20))
    assert (found["line"], found["saving_ms"]) == (14, pytest.approx(30, rel=0.01))


@pytest.mark.parametrize(("sending_ms", "expected"), [(20, ["exposed-comm"]), (2, [])])
def test_a_blocking_collective_on_the_cpu(sending_ms, expected):
    def rank(number):
        scene = Scene(id=f"rank{number}", rank=number, world_size=2)
        stack, length = "12 torch/distributed/distributed_c10d.py:9:all_reduce", 21 + sending_ms
        for start in range(0, 5 * length, length):
            scene.op("aten::mm", start, start + 20, "11")
            scene.op("c10d::allreduce_", start + 20, start + 21, stack)
            scene.span("gloo:all_reduce", start + 20.5, start + length - 0.1, thread=2)
            scene.python(start + 21, start + length, stack)
            scene.step(start, start + length)
        return reduce(scene.process())

    found = merge([rank(0), rank(1)]).findings
    assert found["id"].to_list() == expected
    assert not expected or (only(found)["line"], round(only(found)["saving_ms"])) == (12, 20)


def test_warm_up_steps_are_not_judged():
    scene = Scene()
    training_step(scene, 0, slow=200)
    scene.step(0, 220, warmup=1, recorded=0)
    assert scene.run().findings.is_empty()


def test_what_tracing_adds_to_python_is_not_a_saving():
    scene = Scene(recorder="kineto", lines="traced")
    found = only(steps_of(scene, with_python(scene, [60] * 5), plain_ms=30))
    assert found["saving_ms"] == pytest.approx(10, rel=0.25)


def test_the_lines_of_one_python_loop_are_one_finding():
    scene = Scene()
    scene.texts["train.py"] = (
        "\n" * 8 + "for step in steps:\n" + "  work()\n" * 4 + "  for x in xs:\n    a()\n    b()\n"
    )

    def body(start, _):
        training_step(scene, start)
        for line, begin, end in ((14, 20, 22), (15, 22, 28), (16, 28, 32)):
            scene.python(start + begin, start + end, line)
        return 32

    found = only(steps_of(scene, body))
    assert (found["line"], round(found["saving_ms"])) == (15, 12)


@pytest.mark.parametrize(("modules", "expected"), [(1, ["many-small-ops"]), (400, [])])
def test_small_operators_count_in_a_loop_but_not_in_a_deep_model(modules, expected):
    scene = Scene()

    def body(start, _):
        for index in range(400):
            begin = start + index / 100
            scene.op("aten::add", begin, begin + 0.01, f"11 @ 4 @layers.{index % modules}")
        return 4

    assert steps_of(scene, body)["id"].to_list() == expected


def test_what_recording_adds_to_small_operators_is_not_a_saving():
    scene = Scene()

    def body(start, _):
        for index in range(2000):
            scene.op("aten::add", start + index * 0.002, start + (index + 1) * 0.002, "11")
        scene.op("aten::mm", start + 4, start + 6, "12")
        return 6

    assert only(steps_of(scene, body, plain_ms=4))["saving_ms"] == pytest.approx(1.8, abs=0.05)


@pytest.mark.parametrize(
    ("node", "backward_ms", "fix"),
    [
        ("SelectBackward0", 6, "unbind"),
        ("ConvolutionBackward0", 6, None),
        ("ConvolutionBackward0", 20, "Detach"),
    ],
)
def test_backward_is_judged_by_its_kind(node, backward_ms, fix):
    scene = Scene()

    def body(start, index):
        for call in range(4):
            seq, begin = 4 * index + call, start + 4 + call * backward_ms
            scene.op("aten::op", start + call, start + call + 1, "11", makes=seq)
            scene.node(node, begin, begin + backward_ms, f"12 {BACKWARD}", seq=seq)
        return 4 + 4 * backward_ms

    found = steps_of(scene, body)
    assert found["line"].to_list() == ([11] if fix else [])
    if fix:
        assert fix in only(found)["fix"]
        assert only(found)["saving_ms"] == pytest.approx(4 * (backward_ms - 2), abs=0.1)


@pytest.mark.parametrize(
    ("name", "foreach", "fix"),
    [("Adam", False, "fused=True"), ("RMSprop", False, "foreach=True"), ("Adam", None, None)],
)
def test_a_modest_optimizer_loop_counts_only_if_it_was_asked_for(name, foreach, fix):
    facts = {"class": name, "foreach": foreach, "fused": None, "supports_fused": name == "Adam"}
    scene = Scene(optimizers=[facts])

    def body(start, _):
        scene.op("aten::mm", start, start + 10, "11")
        scene.span(f"Optimizer.step#{name}.step", start + 10, start + 14)
        for index in range(400):
            scene.op("aten::add_", start + 10 + index / 100, start + 10.01 + index / 100, "13")
        return 14

    found = steps_of(scene, body)
    assert found["line"].to_list() == ([13] if fix else [])
    assert not fix or fix in only(found)["fix"]


@pytest.mark.parametrize(("cores", "words"), [(16, "Pass `num_workers=4`"), (2, "`num_workers=2`")])
def test_workers_are_advised_by_the_cores_there_are(cores, words):
    scene = training(5, slow=60, cpu_count=cores, loaders=[{"num_workers": 0}])
    found = only(scene.run().findings)
    assert (found["id"], found["line"], round(found["saving_ms"])) == ("data-starved", 10, 62)
    assert words in found["fix"]


def test_a_loop_without_a_dataloader_is_not_told_to_set_its_workers():
    assert only(training(5, slow=60).run().findings)["fix"].startswith("Prepare batches ahead")


def test_a_starved_loop_points_into_its_workers():
    loaders = [{"num_workers": 2, "persistent_workers": False}]
    scene = Scene(cpu_count=16, loaders=loaders)
    worker = Scene(id="worker", role="worker", parent="main")
    worker.span("Data", 0, 60, SpanKind.FETCH, key=7)
    worker.python(0, 50, "3")
    worker.python(50, 60, "4")
    now = 0
    for wait in (40, 0.1) * 3:
        scene.span("Data", now, now + wait, SpanKind.FETCH, "10", key=7)
        scene.op("aten::mm", now + wait, now + wait + 10, "11")
        scene.step(now, now + wait + 10)
        now += wait + 10
    found = only(scene.run([worker]).findings)
    assert (found["line"], round(found["saving_ms"])) == (3, 20)
    assert "`num_workers=6`" in found["fix"]


@pytest.mark.parametrize(
    ("guards", "fix"),
    [
        ([f"0/{n}: tensor 'x' size mismatch at index 0. expected {n}" for n in range(3)], "Pad"),
        (
            ["0/0: tensor 'x' size mismatch", "0/1: GLOBAL_STATE changed", "0/2: self.training"],
            None,
        ),
    ],
)
def test_recompiles_count_when_one_guard_keeps_failing(guards, fix):
    scene = training(5)
    scene.rows["compiles"] = [(0, ns(100), "train.py", 3, "f", guard) for guard in ["", *guards]]
    found = scene.run().findings
    assert found["saving_ms"].to_list() == ([60] if fix else [])
    assert not fix or fix in only(found)["fix"]


@pytest.mark.parametrize("seed", range(6))
def test_steps_that_are_slow_by_chance_are_no_spikes(seed):
    chance = random.Random(seed)
    rate = (0.03, 0.1, 0.3)[seed % 3]
    lengths = [20 + (chance.random() < rate) * chance.uniform(20, 120) for _ in range(200)]
    assert timed(lengths).is_empty()


def test_a_rhythm_is_found_among_chance():
    chance = random.Random(0)
    lengths = [120 if n % 25 == 0 else 20 + 30 * (chance.random() < 0.1) for n in range(5, 205)]
    found = only(timed(lengths))
    assert "once every 25 steps" in found["evidence"]
    assert "Steps 25, 50, 75, 100 and 4 more" in found["evidence"]
    assert found["saving_ms"] == pytest.approx(800 / 205)


def test_huge_spikes_need_no_rhythm_unless_the_machine_was_busy():
    lengths = [520 if n in (17, 43) else 20 for n in range(5, 60)]
    assert "Steps 17 and 43 take up to 520 ms" in only(timed(lengths))["evidence"]
    assert timed(lengths, queued=[length - 20 for length in lengths]).is_empty()


def test_garbage_collection_is_named():
    scene = training(5)
    for start in (140, 300):
        scene.span("gc", start, start + 60, SpanKind.GC)
    assert "gc.freeze()" in only(timed([20, 20, 80, *[20] * 4, 80, *[20] * 20], scene))["fix"]


@pytest.mark.parametrize(("reads", "expected"), [(True, ["host-sync"]), (False, [])])
def test_reading_a_value_drains_the_queue(tmp_path, reads, expected):
    events, period = [], 10_000 if reads else 6000
    for n in range(5):
        start = n * period
        events += [step(n, start, period), op("aten::mm", start, 20), launch(n, start + 5)]
        events.append(kernel("gemm", n, start + 20, 5990))
        if reads:
            events.append(op("aten::item", start + 30, 6000))
            events.append(launch(100 + n, start + 40, 5980, "cudaStreamSynchronize"))
    found = torchblame.load(write(tmp_path / "trace.json", events)).findings
    assert found["id"].to_list() == expected
    assert not reads or only(found)["saving_ms"] == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("legacy_2021_resnet50_v100", {"unfused-optimizer"}),
        ("ddp_a100_nccl_meta", {"launch-bound"}),
        ("h100_bert_stack_memory", {"launch-bound"}),
        # Its all-reduce is launched from a line's backward, which is not thereby slow.
        ("rocm_mi300_train_stack", {"exposed-comm"}),
        ("cudagraph_triton_train_a100", {"exposed-comm"}),
        ("dlrm_8rank_nccl", {"straggler", "launch-bound", "unfused-optimizer"}),
        ("ns_no_base_v100", set()),
        ("rocm_vllm_graph_decode", set()),
    ],
)
def test_real_gpu_traces(corpus, case, expected):
    run = torchblame.load(next(corpus.glob(f"{case}*")))
    assert set(run.findings["id"]) == expected
    savings = run.findings["saving_ms"].drop_nulls().to_list()
    assert savings == sorted(savings, reverse=True)
    assert all(0 < saving < run.summary.recorded_ms / run.summary.divisor for saving in savings)


def test_source_text_stays_text_in_the_terminal():
    scene = training(5, slow=60)
    scene.texts["train.py"] = "\n" * 9 + "load('[red]\x1b[2J" + "x" * 200 + "')\n"
    shown = as_text(scene.run()).partition("Findings")[2].partition("Step")[0]
    assert "load('[red]\\x1b[2J" in shown
    assert max(map(len, shown.splitlines())) <= 80
