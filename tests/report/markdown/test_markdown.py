"""Checked with a real Markdown parser."""

import html
import re

import pytest
from click.testing import CliRunner
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from kineto_events import kernel, launch, op, step, write
from markdown_it import MarkdownIt
from scenes import training

from torchblame.cli import diff, report
from torchblame.reading.loading import load
from torchblame.report.markdown.report import as_markdown
from torchblame.report.markdown.text import code, document, sentence, table

NASTY = "x = a | b  # <script>`@ann` **[y](http://e.example)** \\| #12"


def rendered(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown)


def cells(page):
    rows = re.findall(r"<tr>(.*?)</tr>", page, re.DOTALL)
    found = [re.findall(r"<td.*?>(.*?)</td>", row) for row in rows]
    return [[html.unescape(re.sub("</?code>", "", cell)) for cell in row] for row in found if row]


def printed(command, *arguments):
    result = CliRunner().invoke(command, [*map(str, arguments), "--markdown"])
    assert result.exit_code == 0, result.output
    return rendered(result.stdout)


def saved(folder, slow):
    scene = training(12, slow, argv=["train.py"])
    scene.texts["train.py"] = f"{NASTY}\n" * 20
    return scene.save(folder)


def test_the_first_screen(tmp_path):
    page = printed(report.command, saved(tmp_path, 30))
    assert "<code>data-starved</code>" in page
    assert ["data", "32.0", "64%"] in cells(page)
    assert ["32.0", "0", "0", "32.0", "train.py:10", NASTY] in cells(page)
    assert not re.search("<(script|a )", page)


@pytest.mark.parametrize(("by", "key"), [("op,line", "aten::mm"), ("module", "layers.0")])
def test_a_grouping(tmp_path, by, key):
    page = printed(report.command, saved(tmp_path, 0), "--by", by)
    assert any(key in row for row in cells(page))


def test_the_workers_lines_are_apart_from_the_steps():
    run = load(ROOT / "tests/fixtures/format-2")
    tables = {part.partition(",")[0]: part for part in as_markdown(run).split("### ")}
    costliest = run.lines.filter(process="worker").sort("total_ms").row(-1, named=True)
    assert f":{costliest['line']}`" in tables["DataLoader workers"]
    assert f":{costliest['line']}`" not in tables["Lines"]


def test_one_step_has_its_own_time(tmp_path):
    page = printed(report.command, saved(tmp_path, 30), "--step", 7)
    assert "step 7 alone" in page
    assert "<h3>Step 7: 50.0 ms</h3>" in page
    assert ["all", "50.0", ""] in cells(page)


def test_a_gpus_kernels(tmp_path):
    events = [step(0, 0, 9000), op("aten::mm", 100, 100), launch(1, 110)]
    write(tmp_path / "trace.json", [*events, kernel("void at::native::gemm(int)", 1, 200, 4000)])
    page = printed(report.command, tmp_path / "trace.json")
    assert "the GPU is busy for 4.00 ms" in page
    assert ["4.00", "gemm"] in cells(page)


def test_a_diff(tmp_path):
    page = printed(diff.command, saved(tmp_path / "a", 0), saved(tmp_path / "b", 10))
    assert ["+10.0", "2.00", "12.0", f"train.py:10 {NASTY}", ""] in cells(page)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text("ab1. `|\\*_<>[]()!#@&;~-+=\n:/", min_size=1))
def test_any_text_stays_text(text):
    page = rendered(document([[sentence(text)], table("t", ["a", "b"], [[code(text), "end"]])]))
    assert set(re.findall(r"<(\w+)", page)) <= {
        "p",
        "code",
        "h3",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert cells(page) == [[text.replace("\n", "\\n").strip(), "end"]]
