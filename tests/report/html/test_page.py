"""The page in a real browser. Every test also fails on a console error or a request."""

import dataclasses
import re
import textwrap

import pytest
from browser import watched_page
from harness import Project, line_of
from literal_budget import between, step, whole_run
from playwright.sync_api import expect
from scenes import Scene, training

import torchblame
from torchblame.analysis.stalls.results import Place, Stall, Stalled
from torchblame.store.schema import SpanKind

VIEWS = [
    "Overview",
    "Whole run",
    "Blame",
    "Modules",
    "Operators",
    "Flame graph",
    "Timeline",
    "Memory",
    "Ranks",
    "Critical path",
    "Roofline",
]
HOSTILE = "</script><img src=x onerror=alert(1)><!--"

PROGRAM = textwrap.dedent(
    """
    import time

    import torch
    from torch import nn


    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            time.sleep(0.002)  # loading
            return torch.ones(64)


    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
            self.head = nn.Linear(64, 3)

        def forward(self, x):
            time.sleep(0.15)  # planted
            self.scratch = torch.ones(4 << 20)  # wider than a phone, with this  # memory
            return self.head(self.layers(x))  # layers


    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(Slow(), 2, num_workers=1):
        model(batch).sum().backward()  # call
        optimizer.step()
    """
)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("page"), "native")
    project.write(PROGRAM)
    project.torchblame("run", "--out", project.out, "--shapes", "--html", "r.html", "train.py")
    return project


@pytest.fixture
def report(page, recorded):
    page.goto((recorded.folder / "r.html").as_uri())
    return page


def open_view(page, title):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=title).click()
    view = page.get_by_role("main", name=title)
    expect(view).to_be_visible()
    return view


def place(marker):
    return f"train.py:{line_of(PROGRAM, marker)}"


def cells(row):
    return [text.strip() for text in row.locator("td").all_inner_texts()]


def test_the_top_line_leads_to_its_source_and_its_finding(report):
    expect(report.locator(".finding").first).to_contain_text(place("planted"))
    top = report.locator(".card", has_text="Top lines").locator("tbody tr").first
    top.get_by_role("link", name=place("planted")).click()

    selected = report.locator(".source .selected")
    expect(selected).to_contain_text("time.sleep(0.15)  # planted")
    expect(selected).to_be_in_viewport()
    expect(selected.locator(".t-comment")).to_have_text("# planted")
    expect(report.locator(".source .selected + tr")).to_contain_text("python-hot-line")
    expect(report.get_by_role("region", name="Callers")).to_contain_text(place("call"))

    report.reload()
    expect(selected).to_contain_text("# planted")
    report.go_back()
    expect(report.get_by_role("main", name="Overview")).to_be_visible()


def test_a_line_shows_its_operators_shapes_modules_and_callees(report):
    open_view(report, "Blame").get_by_text("# layers").click()
    expect(report.get_by_role("region", name="Operators")).to_contain_text("aten::")
    expect(report.get_by_role("region", name="Input shapes")).to_contain_text("2×64")
    expect(report.get_by_role("region", name="Modules")).to_contain_text("layers.1")
    report.get_by_role("region", name="Callers").get_by_role("link").click()
    expect(report.get_by_role("region", name="Callees")).to_contain_text(place("planted"))


def test_memory_names_the_line_that_holds_the_peak(report):
    view = open_view(report, "Memory")
    holder = (
        view.locator(".card", has_text="Live at the peak of the whole run")
        .locator("tbody tr")
        .first
    )
    expect(holder).to_contain_text(place("memory"))
    expect(holder).to_contain_text("32.0 MiB")  # the new tensor, and the last step's
    expect(view.get_by_role("img", name="Live memory").locator("canvas")).to_be_visible()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_keyboard_opens_every_view(browser, recorded, scheme):
    with watched_page(browser, color_scheme=scheme) as page:
        page.goto((recorded.folder / "r.html").as_uri())
        for number, title in enumerate(VIEWS, 1):
            page.keyboard.press(str(number) if number < 10 else "]")
            view = page.get_by_role("main", name=title)
            expect(view.locator(".empty")).to_have_count(int(title == "Ranks"))
            expect(view).not_to_contain_text(re.compile("NaN|undefined|null"))
        expect(page.locator("html")).to_have_css("color-scheme", scheme)
        page.keyboard.press("t")
        expect(page.locator("html")).not_to_have_css("color-scheme", scheme)
        page.reload()
        expect(page.locator("html")).not_to_have_css("color-scheme", scheme)


# The text of the source, findings and figures that is outside the window, or cut by a box.
CUT_OFF = """() => [...document.querySelectorAll(
    "nav[aria-label=Views] a, h1, .python, td.text, .finding, .heat, td.figure, .stat, .choice"
)].filter(part => {
    const range = document.createRange();
    range.selectNodeContents(part);
    const right = Math.max(...[...range.getClientRects()].map(box => box.right));
    for (let box = part.parentElement; box; box = box.parentElement)
        if (getComputedStyle(box).overflowX !== "visible" && !box.closest(".below")
            && right > box.getBoundingClientRect().right + 1) return true;
    return right > innerWidth;
}).map(part => part.textContent)"""


@pytest.mark.parametrize("width", [390, 700, 960])
def test_nothing_is_cut_off_in_a_narrow_window(report, width):
    report.set_viewport_size({"width": width, "height": 800})
    for title in VIEWS:
        expect(report.get_by_role("main", name=title)).to_be_visible()
        assert report.evaluate(CUT_OFF) == [], title
        if title == "Blame":
            expect(report.locator(".selected .text")).to_be_in_viewport(ratio=1)
            assert report.locator(".source .finding").first.bounding_box()["width"] > 340
        report.keyboard.press("]")


def test_memory_figures_say_which_peak_they_are(report):
    expect(report.locator(".stats")).to_contain_text("Tensor peak of the whole run")
    expect(open_view(report, "Modules").locator("thead")).to_contain_text("At run's peak")
    open_view(report, "Overview").get_by_role("link", name="Host memory").click()
    expect(report.get_by_role("heading", name="Peak of the whole run: 32")).to_be_visible()
    expect(report.locator(".card", has_text="Host memory")).to_contain_text("limit")


def test_a_notebook_gets_the_page_in_a_sandbox(page, recorded):
    page.set_content(f"<main>cell</main>{torchblame.load(recorded.out)._repr_html_()}")
    frame = page.frame_locator("iframe")
    frame.get_by_role("link", name="Timeline").click()
    expect(frame.get_by_role("button", name="DataLoader worker")).to_be_visible()
    assert page.url == "about:blank"
    assert page.evaluate("document.querySelector('iframe').contentDocument") is None


def test_the_gutter_has_each_cost_per_step(show):
    page = show(training(steps=3).run(), "blame?file=train.py&line=4")
    assert page.locator(".source th").all_inner_texts()[:3] == ["Forward", "Backward", "Python"]
    assert cells(page.locator(".selected"))[:3] == ["6.00 ms", "10.0 ms", ""]
    page.keyboard.press("j")
    expect(page.locator(".selected")).to_contain_text("line_10()")
    assert cells(page.locator(".selected"))[:3] == ["", "", "2.00 ms"]


def test_a_long_file_is_folded_around_its_costs(show):
    scene = training()
    scene.texts["train.py"] += "far_away()\n" * 300
    page = show(scene.run(), "blame")
    expect(page.get_by_text("far_away")).to_have_count(0)
    page.get_by_role("button", name="382 lines").click()
    expect(page.get_by_text("far_away")).to_have_count(300)


def test_modules_sort_search_and_fold(show):
    scene = Scene()
    scene.op("aten::mm", 0, 5, "1 @ 2 @wide")
    scene.op("aten::mm", 5, 6, "1 @ 3 @deep", makes=1)
    scene.node("MmBackward0", 6, 9, seq=1)
    scene.step(0, 9)
    page = show(scene.run(), "modules")
    names = page.locator(".branch > :first-child")
    expect(names).to_have_text(["Net", "wide", "deep"])
    page.get_by_role("button", name="Backward").click()
    expect(names).to_have_text(["Net", "deep", "wide"])
    page.get_by_role("button", name="Net").click()
    expect(names).to_have_text(["Net"])
    page.keyboard.press("/")
    page.keyboard.type("wid")
    expect(names).to_have_text(["Net", "wide"])


def test_the_flame_graph_hangs_backward_under_its_forward_line(show):
    page = show(training().run(), "flame")
    selection = page.get_by_role("status").last
    for _ in range(4):
        page.keyboard.press("ArrowDown")
    expect(selection).to_contain_text("train.py:4 main16.0 ms, 80%")
    page.keyboard.press("ArrowDown")
    expect(selection).to_contain_text("layers.* (Layer)16.0 ms")
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(selection).to_contain_text("backward10.0 ms, 50%")
    expect(page).to_have_url(re.compile("zoom="))

    page.get_by_role("button", name="Reset zoom").click()
    page.get_by_role("searchbox").fill("aten::mm")
    expect(page.locator("output")).to_have_text("1 match: 6.00 ms, 30%")


def test_the_timeline_leads_from_backward_to_its_forward(show, tmp_path):
    page = show(torchblame.load(training().save(tmp_path / "run")), "timeline")
    canvas, selection = page.locator("canvas"), page.get_by_role("status")
    box = canvas.bounding_box()
    canvas.click(position={"x": box["width"] * 10 / 20, "y": box["height"] - 18})
    expect(selection).to_contain_text("MmBackward05.00 ms, from 8.00 ms")
    page.get_by_role("button", name="caused by aten::mm").click()
    expect(selection).to_contain_text("aten::mm3.00 ms, from 5.00 ms")
    selection.get_by_role("link", name="train.py:4").click()
    expect(page.locator(".selected")).to_contain_text("line_4()")


def test_users_text_stays_text(show, tmp_path):
    scene = Scene(argv=["train.py", HOSTILE], error=HOSTILE)
    frame = scene._intern("frames", HOSTILE, HOSTILE, 1, 0)
    module = scene._intern("modules", HOSTILE, HOSTILE, HOSTILE)
    stack = scene._intern(
        "stacks", scene._intern("stacks", scene.stack(1), frame, module), frame, -1
    )
    scene.texts[HOSTILE] = f"{HOSTILE}\u2028\n"
    scene.rows["ops"].append((1, scene.name(HOSTILE), 0, 0, 9_000_000, stack, -1, 0, -1, -1, -1))
    scene.span(HOSTILE, 0, 9, SpanKind.REGION)
    scene.rows["notes"].append(("odd", HOSTILE))
    scene.step(0, 10)
    page = show(torchblame.load(scene.save(tmp_path / "run"), include="<"))
    for title in VIEWS:
        view = open_view(page, title)
        if title in ("Overview", "Blame", "Modules", "Operators"):
            expect(view).to_contain_text(HOSTILE)
        assert page.locator("img").count() == 0
    open_view(page, "Timeline")
    for _ in range(4):  # down through the phases, the line and the region to the operator
        page.keyboard.press("ArrowDown")
    expect(page.get_by_role("status")).to_contain_text(HOSTILE)
    assert page.locator("img").count() == 0
    assert HOSTILE in page.title()
    assert page.locator("script").count() == 2


def test_views_without_data_say_how_to_get_it(show):
    scene = Scene(lines="none")
    scene.step(0, 10, observed=0, recorded=0)
    page = show(scene.run(), "nonsense?line=x&zoom=%")
    expect(page.get_by_role("main", name="Overview")).to_be_visible()
    hints = [
        "torchblame run",
        *["--no-stacks"] * 2,
        *["--all-steps"] * 3,
        "--no-memory",
        "torchrun",
        "--all-steps",
        "--shapes",
    ]
    for title, hint in zip(VIEWS[1:], hints, strict=True):
        expect(open_view(page, title).locator(".empty")).to_contain_text(hint)


def test_ranks_mark_their_straggler(show, corpus):
    run = torchblame.load(corpus.glob("dlrm_8rank_nccl/rank[137]*"))
    page = show(run, "ranks")
    rows = page.locator(".card", has_text="Rank against phase").locator("tbody tr")
    expect(rows).to_have_count(3)
    expect(rows.filter(has_text="straggler").locator("td").first).to_have_text("7 straggler")
    expect(open_view(page, "Timeline").get_by_role("button", name="Rank")).to_have_count(3)


def test_a_gpu_trace_shows_kernels_on_their_lines(show, corpus):
    page = show(torchblame.load(corpus / "rocm_mi300_train_stack"))
    for title in reversed(VIEWS[2:]):
        open_view(page, title)
    expect(page.get_by_role("region", name="Kernels")).to_contain_text("nccl")
    expect(page.locator(".source thead")).to_contain_text("only each function's first line")


def test_a_diff_puts_the_slower_line_first(page, project):
    training(steps=6).save(project.folder / "before")
    slower = training(steps=6, slow=5)
    slower.meta.cpu = HOSTILE
    slower.save(project.folder / "after")
    project.torchblame("diff", "before", "after", "--html", "diff.html")
    page.goto((project.folder / "diff.html").as_uri())
    expect(page.locator(".stats")).to_contain_text("+25%")
    first = page.locator(".card", has_text="Source").locator("tbody tr").first
    assert cells(first)[:5] == ["train.py:10", "line_10()", "2.00 ms", "7.00 ms", "+5.00 ms"]
    assert page.locator("img").count() == 0
    titles = [f"{what}, host time per step" for what in ("Phases", "Lines", "Modules")]
    expect(page.locator(".card h2")).to_have_text(titles)


def test_a_line_of_the_whole_run_leads_to_its_source(show):
    page = show(whole_run([step(), between({30: 900}), step({31: 400}), step()], start_up_ms=50))
    expect(page.locator(".card", has_text="Whole run").first).to_contain_text("between stages")
    view = open_view(page, "Whole run")
    top = view.locator(".card", has_text="Lines, of").locator("tbody tr").first
    assert cells(top) == ["train.py:30", "line_30()", "900 ms", "62%"]
    expect(view.locator(".card", has_text="Long steps")).to_contain_text("train.py:31")
    view.get_by_role("button", name="train", exact=True).click()
    top.get_by_role("link", name="train.py:31").click()
    expect(page.locator(".source .selected")).to_contain_text("line_31()")
    expect(page.get_by_role("complementary")).to_contain_text("In the whole run")


def test_a_stalled_job_lists_what_holds_it_up_first(show):
    def rank(number, line, **more):
        at = Place("train.py", line, HOSTILE)
        return Stalled(
            number, "main", "host", 1, "standing", 7, 20_000, place=at, stack=[at], **more
        )

    members = [rank(0, 12, wait="ranks"), rank(1, 30, awaited=True)]
    stall = Stall(20_000, None, started=True, ongoing=True, circular=False, members=members)
    page = show(dataclasses.replace(training().run(), stall=stall))
    first = page.locator(".card", has_text="Stalled").locator("tbody tr").first
    assert cells(first)[:4] == ["rank 1 holds the job up", "7", "train.py:30", "line_30()"]
    expect(first.get_by_role("link")).to_have_attribute("href", "#blame?file=train.py&line=30")
    first.locator("summary").click()
    expect(first.get_by_text(f"train.py:30 in {HOSTILE}")).to_be_visible()
