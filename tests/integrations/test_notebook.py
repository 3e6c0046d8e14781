"""`%%torchblame` in a real Jupyter kernel, and in a terminal's IPython."""

import sys

import pytest
from harness import Project, line_of

import torchblame
from torchblame.record.observers.native.build import built_libraries

SETUP = """\
%load_ext torchblame
import time, torch, torchblame
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def wait(seconds):
    time.sleep(seconds)  # planted
"""
TRAIN = """\
%%torchblame --out out

for step in range(12):
    wait(SECONDS)
    model(torch.ones(8)).sum().backward()  # model
    optimizer.step()
step + 100
"""
CELLS = {
    "setup": SETUP,
    "first": TRAIN.replace("SECONDS", "0.01"),
    "second": TRAIN.replace("SECONDS", "0.05"),
    "diff": "assert step == 11\ntorchblame.diff(torchblame.load('out', run=1), 'out')",
    "failing": "%%torchblame --out failed\nmodel(torch.ones(8))\n1 / 0",
    "misspelt": "%%torchblame --shape\nran = True",
    "silenced": "%%torchblame --out ~/try#2  # it's quiet\nmodel(torch.ones(8));",
    "unfinished": "%%torchblame\nran = (",
    "awaiting": "%%torchblame\nran = True\nawait __import__('asyncio').sleep(0)",
    "afterwards": "'ran' in globals()",
}


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("notebook"), "native")
    manager = pytest.importorskip("jupyter_client").KernelManager(ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    home = {"IPYTHONDIR": str(project.folder / "ipython"), "HOME": str(project.folder / "home")}
    home["TORCHBLAME_CACHE"] = str(built_libraries()[0].parent)
    manager.start_kernel(cwd=project.folder, env=project.environment(home))
    client, project.cells = manager.client(), {}
    try:
        client.start_channels()
        client.wait_for_ready(300)
        for name, cell in CELLS.items():
            outputs = []
            reply = client.execute_interactive(
                cell, output_hook=outputs.append, timeout=300, stop_on_error=False
            )
            shown = {output["msg_type"]: output["content"] for output in outputs}
            project.cells[name] = {**shown, **reply["content"]}
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return project


def test_the_cell_shows_the_page_and_its_own_value(notebook):
    cell = notebook.cells["first"]
    assert "<iframe" in cell["display_data"]["data"]["text/html"]
    assert f"In[1]:{line_of(SETUP, 'planted')}" in cell["display_data"]["data"]["text/plain"]
    assert cell["execute_result"]["data"]["text/plain"] == "111"


def test_lines_are_named_by_cell_and_a_rerun_is_a_new_run(notebook):
    for number, cell in ((1, "In[2]"), (2, "In[3]")):
        run = torchblame.load(notebook.out, run=number)
        assert run.summary.seen == 12
        top = run.lines.sort("backward_ms").row(-1, named=True)
        assert (top["file"], top["line"]) == (cell, line_of(TRAIN, "model"))
        assert top["source"] == "model(torch.ones(8)).sum().backward()  # model"


def test_a_diff_shows_the_page_and_names_the_line(notebook):
    shown = notebook.cells["diff"]["execute_result"]["data"]
    assert "<iframe" in shown["text/html"]
    assert "torchblame diff" in shown["text/plain"]
    change = torchblame.diff(torchblame.load(notebook.out, run=1), notebook.out)
    assert change.lines.row(0, named=True)["line"] == line_of(SETUP, "planted")
    assert change.lines["delta_ms"][0] == pytest.approx(40, rel=0.25)
    assert change.fails_above(0.05)
    assert not change.fails_above(50)


def test_an_exception_fails_the_cell_after_the_report(notebook):
    cell = notebook.cells["failing"]
    assert cell["ename"] == "ZeroDivisionError"
    assert "program-failed" in cell["display_data"]["data"]["text/plain"]


def test_a_bad_option_runs_nothing(notebook):
    assert "--shapes" in notebook.cells["misspelt"]["evalue"]
    assert notebook.cells["afterwards"]["execute_result"]["data"]["text/plain"] == "False"


def test_a_semicolon_hides_the_value_and_the_line_reads_as_in_a_shell(notebook):
    assert "execute_result" not in notebook.cells["silenced"]
    assert torchblame.load(notebook.folder / "home/try#2").summary.seen == 1


def test_the_text_has_no_colours_though_the_kernel_asks_for_them(notebook):
    assert "\x1b" not in notebook.cells["first"]["display_data"]["data"]["text/plain"]


def test_a_cell_that_cannot_run_says_why(notebook):
    assert notebook.cells["unfinished"]["ename"] == "SyntaxError"
    assert "ast_parse" not in "".join(notebook.cells["unfinished"]["traceback"])
    assert "cell-awaits" in notebook.cells["awaiting"]["evalue"]


@pytest.mark.preloaded
def test_a_terminal_gets_text(project):
    pytest.importorskip("IPython")
    project.write(
        "from IPython.terminal.interactiveshell import TerminalInteractiveShell as Shell\n"
        f"for cell in {[SETUP, CELLS['first']]!r}:\n"
        "    Shell.instance().run_cell(cell, store_history=True).raise_error()\n"
    )
    printed = project.python("train.py", env={"IPYTHONDIR": str(project.folder)}).stdout
    assert f"In[1]:{line_of(SETUP, 'planted')}" in printed
    assert "<iframe" not in printed
