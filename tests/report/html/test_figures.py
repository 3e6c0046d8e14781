"""That the page's figures are what they are said to be, in a real browser."""

import dataclasses

import kineto_events as kineto
import polars as pl
import pytest
from playwright.sync_api import expect
from scenes import Scene, training

import torchblame
from torchblame.analysis.model.run import FINDINGS


def cells(row):
    return [text.strip() for text in row.locator("td").all_inner_texts()]


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, level=2, exact=True))


def find(page, name):
    page.get_by_role("searchbox").fill(name)
    page.keyboard.press("Enter")
    return page.locator(".selection")


class Models(Scene):
    """Its modules are those of whichever model is `root`."""

    root = ""

    def _intern(self, table, *row):
        return super()._intern(table, *((self.root, *row[1:]) if table == "modules" else row))


@pytest.fixture(scope="module")
def two_models():
    """Both have a layer `fc`, and one line calls both."""
    scene = Models()
    for seq, (root, start, forward, backward) in enumerate([("Gen", 0, 5, 1), ("Dis", 10, 2, 4)]):
        scene.root = root
        scene.op("aten::mm", start, start + forward, "1 @ 2 @fc", makes=seq)
        scene.node("MmBackward0", start + 5, start + 5 + backward, seq=seq)
    scene.step(0, 20)
    return scene.run()


@pytest.fixture(scope="module")
def lagging_gpu(tmp_path_factory):
    """Steps of 10 ms with no stacks. Each launches a kernel of 6 ms that ends in the next."""
    events = []
    for number in range(3):
        start = 10_000 * number
        events += [
            kineto.step(number, start, 10_000),
            kineto.op("aten::mm", start + 1_000, 1_000, seq=number),
            kineto.launch(2 * number + 1, start + 1_100),
            kineto.kernel("void at::native::early(int)", 2 * number + 1, start + 4_000, 2_000),
            kineto.op("MmBackward0", start + 3_000, 3_000, seq=number, backward=True),
            kineto.op("aten::mul", start + 7_000, 500),
            kineto.launch(2 * number + 2, start + 7_100),
            kineto.kernel("late", 2 * number + 2, start + 7_500, 6_000),
        ]
    return torchblame.load(kineto.write(tmp_path_factory.mktemp("gpu") / "trace.json", events))


def test_like_named_layers_of_two_models_are_apart(show, two_models):
    page = show(two_models, "blame?file=train.py&line=2")
    entries = page.get_by_role("region", name="Modules").locator("li")
    expect(entries).to_have_text(["Dis.fc6.00 ms", "Gen.fc6.00 ms"])
    entries.get_by_role("link", name="Gen.fc").click()
    expect(page.locator(".branch > :first-child")).to_have_text(["Gen", "fc"])


def test_modules_are_listed_flat_by_backward_time(show, two_models):
    page = show(two_models, "modules")
    for button in ("flat", "Innermost only", "Backward"):
        page.get_by_role("button", name=button).click()
    names = page.locator(".branch > :first-child")
    expect(names).to_have_text(["Dis.fc", "Gen.fc"])
    page.get_by_role("button", name="Forward").click()
    expect(names).to_have_text(["Gen.fc", "Dis.fc"])


def test_another_threads_time_has_its_own_column(show):
    scene = training(steps=1)
    scene.rows["threads"].append((2, "prefetch"))
    scene.op("aten::mm", 0, 9, "4", thread=2)
    page = show(scene.run(), "blame?file=train.py&line=4")
    titles = page.locator(".source th").all_text_contents()
    gutter = dict(zip(titles, cells(page.locator(".selected")), strict=False))
    assert (gutter["Forward"], gutter["Other threads"]) == ("6.00 ms", "9.00 ms")
    expect(page.locator(".selected .badge")).to_have_text("loop + prefetch")
    expect(page.locator(".total")).to_have_text("16.0 ms per step (80%)")
    threads = page.get_by_role("region", name="Threads").locator("li")
    expect(threads).to_have_text(["loop16.0 ms", "prefetch9.00 ms"])


def test_only_a_leaks_bytes_are_saved_per_step(show):
    texts = {"evidence": "", "fix": "", "saving_bytes": 2048}
    found = [{"id": "memory-leak", **texts}, {"id": "attention", "saving_ms": 3.0, **texts}]
    page = show(dataclasses.replace(training().run(), findings=pl.DataFrame(found, FINDINGS)))
    expect(page.locator(".saving")).to_have_text(
        ["saves about 2.00 KiB per step", "saves about 3.00 ms per step, and 2.00 KiB of the peak"]
    )


def test_a_gpu_run_shows_its_busy_time_and_top_kernels(show, lagging_gpu):
    page = show(lagging_gpu)
    section = card(page, "GPU")
    expect(section).to_contain_text(f"busy {lagging_gpu.device.step.busy_ms:.2f} ms")
    assert [cells(row) for row in section.locator("tbody tr").all()] == [
        ["late", "1", "6.00 ms", "75%"],
        ["early", "1", "2.00 ms", "25%"],
    ]
    section.get_by_role("link", name="See all").click()
    expect(page.get_by_role("main", name="GPU")).to_contain_text(lagging_gpu.device.verdict)


def test_a_kernel_from_the_step_before_has_its_whole_duration_and_its_cause(show, lagging_gpu):
    page = show(lagging_gpu, "timeline")
    expect(page.get_by_role("main")).to_contain_text("Step 2,")
    selection = find(page, "late")
    expect(selection).to_contain_text("6.00 ms, from −2.50 ms; 3.50 ms of it is in this step")
    expect(selection).to_contain_text("caused by aten::mul, in step 1")


def test_a_flame_graph_without_stacks_has_phases_and_backward_alone(show, lagging_gpu):
    page = show(lagging_gpu, "flame?cost=host")
    selection = page.locator(".selection")
    expect(selection).to_contain_text("no Python stacks")
    find(page, "aten::mm")
    page.get_by_role("application").press("ArrowUp")
    expect(selection).to_contain_text("[forward phase]")
    page.get_by_role("button", name="Backward only").click()
    expect(page.locator("output")).to_have_text("No matches")
    expect(find(page, "MmBackward0")).to_contain_text("3.00 ms, 100% of backward")


def test_backward_alone_keeps_its_forward_lines(show):
    page = show(training().run(), "flame?backward=1")
    expect(find(page, "line_4")).to_contain_text("10.0 ms, 100% of backward")


def test_the_roofline_puts_a_product_under_its_roof(show, tmp_path):
    inputs = {"Input Dims": [[4096, 4096], [4096, 4096]], "Input type": ["c10::BFloat16"] * 2}
    events = [
        kineto.step(0, 0, 2_000),
        kineto.call("train.py(7): main", 0, 2_000),
        kineto.event("cpu_op", "aten::mm", 100, 200, args=inputs),
        kineto.launch(1, 150),
        kineto.kernel("gemm", 1, 200, 1_000),
    ]
    devices = [{"id": 0, "name": "NVIDIA A100-SXM4-40GB"}]
    trace = kineto.write(tmp_path / "trace.json", events, deviceProperties=devices)
    page = show(torchblame.load(trace))
    page.get_by_role("link", name="MFU").click()
    expect(page.locator(".stats")).to_contain_text("utilisation22%")  # of 312 TFLOP/s, over 2 ms
    row = cells(card(page, "Rates").locator("tbody tr").first)
    assert (row[2:4], row[-2:]) == (["1.00 ms", "137 TFLOP/s"], ["compute", "44%"])
    plot = page.get_by_role("img", name="Roofline plot")
    dot, roof = plot.locator("circle"), plot.locator("polyline.main")
    assert dot.bounding_box()["y"] + dot.bounding_box()["height"] / 2 > roof.bounding_box()["y"]
    dot.click()
    expect(page.get_by_role("complementary")).to_contain_text("train.py:7")


def test_missing_ranks_are_named_and_a_cause_opens_its_rank(show, tmp_path):
    for rank in (0, 1, 4):
        training(id=f"r{rank}", rank=rank, world_size=8).save(tmp_path / "run")
    page = show(torchblame.load(tmp_path / "run"), "ranks")
    expect(page.get_by_role("main")).to_contain_text("3 of 8 ranks. Missing: ranks 2, 3, 5 to 7.")
    page.keyboard.press("7")
    expect(page.get_by_role("main")).to_contain_text("not in the recording: ranks 2, 3, 5 to 7")
    selection = find(page, "MmBackward0")
    rank = page.get_by_role("button", name="Rank 0")
    expect(rank).to_have_attribute("aria-expanded", "true")
    rank.click()
    page.get_by_role("button", name="caused by aten::mm").click()
    expect(selection).to_contain_text("aten::mm3.00 ms, from 5.00 msRank 0")
    expect(rank).to_have_attribute("aria-expanded", "true")


def test_the_critical_path_leads_to_its_lines_and_a_what_if_is_answered(show):
    run = training().run()
    page = show(dataclasses.replace(run, asked=run.what_if({"train.py:4": 0.5})))
    expect(card(page, "What if train.py:4 × 0.5")).to_contain_text("from 20.0 ms to 12.0 ms")
    page.get_by_role("link", name="Critical path").click()
    top = card(page, "Lines on the path").locator("tbody tr").first
    assert cells(top) == ["train.py:4", "line_4()", "16.0 ms", "16.0 ms", "80%"]
    top.click()
    expect(page.locator(".selected")).to_contain_text("line_4()")


def test_the_timeline_marks_the_kernels_on_the_critical_path(show, tmp_path):
    events = [
        kineto.step(0, 0, 10_000),
        kineto.op("aten::mm", 100, 200),
        kineto.launch(1, 150),
        kineto.kernel("long", 1, 200, 9_000),
        kineto.op("aten::mul", 400, 200),
        kineto.launch(2, 450),
        kineto.kernel("aside", 2, 500, 1_000, stream=9),
        kineto.launch(3, 700, 8_510, name="cudaDeviceSynchronize"),
    ]
    page = show(torchblame.load(kineto.write(tmp_path / "trace.json", events)), "critical")
    expect(card(page, "Critical path")).to_contain_text("GPU9.0")
    page.get_by_role("link", name="See it on the timeline").click()
    expect(find(page, "long")).to_contain_text("9.00 ms")
    page.get_by_role("searchbox").fill("aside")
    expect(page.locator("output")).to_have_text("No matches")
