"""The HTML report's size and drawing time: `python -m bench.page`. Targets: 5 MB and 2 s.

Each view is opened in a new tab, and timed from the navigation's start to the frame after its
first paint. The page's own CPU time is given too, which a busy machine hardly changes.
The row for the largest trace needs TORCHBLAME_TRACE_CORPUS.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from bench.common import TORCHBLAME, print_table, run

VIEWS = (
    *("overview", "run", "blame", "modules", "operators", "flame", "timeline", "memory"),
    *("ranks", "critical", "roofline", "gpu"),
)
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]

LONG_RUN = """
import torch

layers = [torch.nn.Linear(32, 32) for _ in range(4)]
model = torch.nn.Sequential(*layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10_000):
    optimizer.zero_grad()
    model(torch.randn(8, 32)).square().mean().backward()
    optimizer.step()
"""

PAINTED = """() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(
    () => done(document.querySelector("main") && performance.now()))))"""


def inputs(folder):
    script = folder / "long_run.py"
    script.write_text(LONG_RUN)
    programs = {"distilgpt2 example": "examples/finetune_distilgpt2.py", "10,000 steps": script}
    for index, (name, program) in enumerate(programs.items()):
        run(*TORCHBLAME, "run", "--out", folder / str(index), program)
        yield name, folder / str(index)
    if corpus := os.environ.get("TORCHBLAME_TRACE_CORPUS"):
        yield "ddp_v100_memory (54 MB trace)", Path(corpus) / "ddp_v100_memory"


def draw(browser, url):
    """Milliseconds on the clock, and of the page's main thread on a core."""
    page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")
    page.goto(url)
    painted = page.evaluate(PAINTED)
    metrics = {m["name"]: m["value"] for m in devtools.send("Performance.getMetrics")["metrics"]}
    page.context.close()
    return painted, metrics["ThreadTime"] * 1000


def measure(browser, source, page, repeats):
    start = time.perf_counter()
    run(*TORCHBLAME, "report", source, "--html", page)
    seconds = time.perf_counter() - start
    drawn, cpu = {}, {}
    for view in VIEWS:
        times = [draw(browser, f"{page.as_uri()}#{view}") for _ in range(repeats)]
        drawn[view], cpu[view] = map(statistics.median, zip(*times, strict=True))
    slowest = max(drawn, key=drawn.get)
    return [
        f"{page.stat().st_size / 1e6:.2f} MB",
        f"{seconds:.1f} s",
        f"{drawn['overview']:.0f} ms",
        f"{drawn[slowest]:.0f} ms ({slowest})",
        f"{max(cpu.values()):.0f} ms",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="measure these instead")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        print("chromium is not on PATH: skipping the page's benchmark")
        return
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = Path(scratch)
        sources = [(path.name, path.resolve()) for path in args.paths] or list(inputs(folder))
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        rows = [
            [name, *measure(browser, source, folder / "report.html", args.repeats)]
            for name, source in sources
        ]
    header = ["input", "page", "`report --html`", "overview drawn", "slowest view", "most CPU"]
    print_table("The HTML report", header, rows)


if __name__ == "__main__":
    main()
