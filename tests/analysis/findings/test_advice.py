"""The rules about settings and compute, and the wording of remedies, on literal recordings."""

import json

import pytest
from kineto_events import kernel, launch, op, step, write
from scenes import BACKWARD, Scene, ns, training
from screen_text import as_text

import torchblame
from torchblame.analysis.findings import RULES
from torchblame.analysis.model.wording import place
from torchblame.report.file_names import short_names
from torchblame.store.schema import NONE, SpanKind
from torchblame.trial.fixes import FIXES_FOR_FINDING

TRAINER = "transformers/trainer.py:2000:Trainer.train"
LIGHTNING = "lightning/pytorch/loops/fit_loop.py:200:_FitLoop.run"


def repeat(scene, length, body, stage="train", found_by="optimizer"):
    """`body(start, index)` fills each of six steps."""
    for index in range(6):
        body(index * length, index)
        scene.step(index * length, (index + 1) * length, stage, found_by)
    return scene


def found(scene, id):
    rows = scene.run().findings.filter(id=id).to_dicts()
    return rows[0] if rows else None


def shapes(*sizes):
    return json.dumps(sizes)


def crowded(queued_ms, **meta):
    """Steps of 100 ms, in which one backward takes 19 times its forward."""
    scene = Scene(**meta)

    def body(start, index):
        scene.op("aten::convolution", start, start + 5, "11", makes=index)
        scene.node("ConvolutionBackward0", start + 5, start + 100, f"12 {BACKWARD}", seq=index)
        scene.rows["step_cpu"].append((ns(start + 100), ns(100 - queued_ms), ns(queued_ms)))

    return repeat(scene, 100, body)


@pytest.mark.parametrize(
    ("meta", "queued_ms", "advised"),
    [
        ({"torch_threads": 16, "cpu_count": 2}, 80, 2),
        ({"torch_threads": 8, "cpu_count": 8, "local_ranks": 4}, 80, 2),
        # Each rank has cores of its own.
        ({"torch_threads": 2, "cpu_count": 2, "local_ranks": 4, "bound_to": [0, 1]}, 80, None),
        # Other programs have the cores.
        ({"torch_threads": 8, "cpu_count": 8}, 80, None),
        # OpenMP has bound the first thread to one core, and the others elsewhere.
        ({"torch_threads": 8, "cpu_count": 1, "bound_to": [0]}, 0, None),
    ],
)
def test_threads_are_held_against_the_cores_of_a_rank(meta, queued_ms, advised):
    [finding] = crowded(queued_ms, **meta).run().findings.to_dicts()
    assert finding["id"] == ("too-many-threads" if advised else "slow-backward")
    if advised:
        assert f"`OMP_NUM_THREADS={advised}`" in finding["fix"]
        assert (finding["line"], finding["saving_ms"]) == (11, pytest.approx(80, rel=0.02))


def test_a_busy_worker_takes_a_core():
    loaders = [{"num_workers": 2, "persistent_workers": True}]
    scene = crowded(30, torch_threads=4, cpu_count=4, loaders=loaders)
    worker = Scene(id="worker", role="worker", parent="main")
    worker.span("Data", 0, 110, SpanKind.FETCH, key=7)
    worker.python(0, 110, "3")
    for start in range(0, 600, 100):
        scene.span("Data", start, start + 0.01, SpanKind.FETCH, "10", key=7)
    [finding] = scene.run([worker]).findings.to_dicts()
    assert "4 threads beside 1 busy DataLoader worker" in finding["evidence"]
    assert "set_num_threads(3)" in finding["fix"]


def restarting(caller, starts=3, new_loader=0, persistent=0):
    scene = training(50)
    for index in range(starts):
        loader, stack = (4, new_loader, persistent), scene.stack(f"10 {caller}")
        scene.rows["worker_starts"].append((1, ns(300 * index), ns(150), 0, *loader, stack, NONE))
    return found(scene, "worker-restarts")


@pytest.mark.parametrize(
    ("caller", "options", "fix"),
    [
        ("", {}, "Pass `persistent_workers=True` to the DataLoader."),
        (TRAINER, {}, "Pass `dataloader_persistent_workers=True` to `TrainingArguments`."),
        (LIGHTNING, {}, "Pass `persistent_workers=True` to the DataLoader in `train_dataloader()`"),
        ("", {"new_loader": 1}, "Make the DataLoader once, before the loop, and pass `persistent"),
        ("", {"new_loader": 1, "persistent": 1}, "Make the DataLoader once, before the loop: "),
        (LIGHTNING, {"new_loader": 1, "persistent": 1}, "Pass `reload_dataloaders_every_n_epochs"),
    ],
)
def test_restarts_get_the_setting_that_is_missing(caller, options, fix):
    finding = restarting(caller, **options)
    assert finding["fix"].startswith(fix)
    assert finding["saving_ms"] == pytest.approx(2 * 150 / 50)


def test_a_loaders_first_start_is_no_restart():
    assert restarting("", starts=1) is None


@pytest.mark.parametrize(("workers", "ranks", "advised"), [(0, 1, 4), (0, 2, 2), (4, 1, None)])
def test_no_more_workers_than_cores(workers, ranks, advised):
    loaders = [{"num_workers": workers, "persistent_workers": True}]
    scene = training(5, slow=200, cpu_count=4, local_ranks=ranks, loaders=loaders)
    fix = found(scene, "data-starved")["fix"]
    assert f"`num_workers={advised}`" in fix if advised else "num_workers" not in fix


def attending(*others, values=(8, 128, 16)):
    scene = Scene()

    def body(start, _):
        scene.op("aten::bmm", start, start + 2, "11 4", shapes=shapes([8, 128, 16], [8, 16, 128]))
        scene.op("aten::_softmax", start + 2, start + 18, "11 5", shapes=shapes([2, 4, 128, 128]))
        for other in others:
            scene.op(other, start + 18, start + 18.01, "11 5")
        left = [8, 128, values[1]]
        scene.op("aten::bmm", start + 18.5, start + 20, "11 6", shapes=shapes(left, values))

    return found(repeat(scene, 20, body, "predict", "batch"), "unfused-attention")


def test_attention_is_known_by_its_shapes():
    finding = attending()
    assert (finding["line"], finding["saving_ms"]) == (5, pytest.approx(0.85 * 16, rel=0.02))
    assert attending(values=(8, 64, 16)) is None


@pytest.mark.parametrize("other", ["aten::scaled_dot_product_attention", "aten::bernoulli_"])
def test_fused_attention_is_not_advised_where_it_falls_back(other):
    assert attending(other) is None


@pytest.mark.parametrize(
    ("stage", "found_by", "lengths", "is_found"),
    [
        ("decode", "generate", range(50, 56), True),
        ("decode", "generate", [1] * 6, False),
        ("predict", "module", range(50, 56), True),
        ("predict", "module", [50, 1, 1, 1, 1, 1], False),
        ("predict", "batch", range(50, 56), False),  # texts sorted by length
    ],
)
def test_generation_without_a_cache(stage, found_by, lengths, is_found):
    scene = Scene()

    def body(start, index):
        ids = shapes([100, 8], [1, lengths[index]])
        scene.op("aten::embedding", start, start + 1, "11 @ 4 @embed", shapes=ids)
        scene.op("aten::addmm", start + 1, start + 18, "11 @ 5 @head")
        scene.op("aten::argmax", start + 18, start + 19, "12")
        scene.op("aten::cat", start + 19, start + 20, "12")

    finding = found(repeat(scene, 20, body, stage, found_by), "no-kv-cache")
    assert (finding and finding["line"]) == (11 if is_found else None)


@pytest.mark.parametrize(
    ("longest", "tokens", "ids", "fix"),
    [
        (30, 200, [8, 100], "as its `data_collator`"),
        (100, 200, [8, 100], "`group_by_length=True`"),
        (100, 600, [8, 100], None),
        (30, 200, [8, 5], None),  # the padded tensor was the labels
    ],
)
def test_padding(longest, tokens, ids, fix):
    scene = Scene()

    def body(start, _):
        stack = f"11 {TRAINER} @ 4"
        scene.rows["padding"].append((ns(start), 8, 100, longest, tokens, scene.stack("10")))
        scene.op("aten::embedding", start, start + 20, stack, shapes=shapes([50, 8], ids))

    finding = found(repeat(scene, 20, body, "predict", "batch"), "padding-waste")
    assert fix in finding["fix"] if fix else finding is None


@pytest.mark.parametrize(
    ("between", "ms", "is_found"),
    [("aten::view", 2, True), ("aten::mm", 2, False), ("aten::view", 0.02, False)],
)
def test_a_chain_is_long_unbroken_and_of_large_tensors(between, ms, is_found):
    scene, names = Scene(), ["aten::mul", "aten::add", "aten::tanh"]

    def body(start, _):
        for index, name in enumerate([*names, between, *names]):
            scene.op(name, start + index * ms, start + (index + 1) * ms, "11 @ 4")

    finding = found(repeat(scene, 7 * ms, body, "predict", "batch"), "fusable-chain")
    assert bool(finding) == is_found


@pytest.mark.parametrize(
    ("source", "pins"), [("Pageable", True), ("Pinned", False)], ids=["pageable", "pinned"]
)
def test_a_blocking_copy_is_advised_what_it_lacks(tmp_path, source, pins):
    """The copy waits for the last step's kernel, and the host's own 4 ms then hide nothing."""
    events = []
    for index in range(6):
        now, copy, product = 10_000 * index, 3 * index + 1, 3 * index + 2
        name = f"Memcpy HtoD ({source} -> Device)"
        events += [
            step(index, now, 10_000),
            op("aten::to", now, 6010),
            launch(copy, now + 2, name="cudaMemcpyAsync"),
            kernel(name, copy, now + 5000, 1000, cat="gpu_memcpy", bytes=2**24),
            launch(copy + 2, now + 10, 5995, name="cudaStreamSynchronize"),
            op("aten::cumsum", now + 6020, 3900),
            op("aten::mm", now + 9950, 30),
            launch(product, now + 9960),
            kernel("gemm", product, now + 10_000, 5000),
        ]
    [finding] = torchblame.load(write(tmp_path / "trace.json", events)).findings.to_dicts()
    assert (finding["id"], "`pin_memory=True`" in finding["fix"]) == ("blocking-copies", pins)
    assert "non_blocking=True" in finding["fix"]
    assert finding["saving_ms"] == pytest.approx(4.5 if pins else 4, abs=0.2)


def test_the_ids_that_choose_trials_exist():
    assert set(FIXES_FOR_FINDING) <= {rule.ID for rule in RULES}


def test_library_lines_show_their_package():
    library = "env/site-packages/transformers/models/gpt2/modeling_gpt2.py"
    assert place(library, 7) == "transformers/…/modeling_gpt2.py:7"
    assert place(r"C:\Lib\site-packages\peft\model.py", 7) == "peft/model.py:7"
    assert list(short_names([library, "/me/model.py"]).values())[1:] == ["model.py"]
    scene = Scene()
    stack = f"11 {library}:7:GPT2.forward @ {library}:9:GPT2.forward @layer"
    repeat(scene, 20, lambda start, _: scene.op("aten::mm", start, start + 20, stack))
    assert "transformers/…/modeling_gpt2.py:9" in as_text(scene.run())
