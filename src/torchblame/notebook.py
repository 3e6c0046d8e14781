"""`%%torchblame`, for IPython and Jupyter."""

import ast
import itertools
import linecache
import os
import shlex
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

import click

from torchblame.api import profile, warning_only
from torchblame.cli import run
from torchblame.errors import TorchblameError
from torchblame.record.program.sources import cell_number
from torchblame.report.file_kinds import Kind
from torchblame.report.frame import framed
from torchblame.report.overwriting import check_file
from torchblame.store.layout import unique_name

# Those of `torchblame run` that mean something for one cell.
_OPTIONS = (
    *("out", "schedule", "all_steps", "recorder", "shapes", "html"),
    *("no_stacks", "no_memory", "no_device", "nvtx", "compile_lines"),
)
_COMMAND = click.Command(
    "%%torchblame",
    params=[option for option in run.command.params if option.name in _OPTIONS],
    help="Run this cell, record it, and show the report.",
)


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext torchblame` calls."""
    from IPython.core.magic import output_can_be_silenced

    @output_can_be_silenced
    def torchblame(line: str, cell: str) -> object:
        __tracebackhide__ = True
        return _profile_cell(shell, line, cell)

    torchblame.__doc__ = _COMMAND.get_help(click.Context(_COMMAND, info_name=_COMMAND.name))
    shell.register_magic_function(torchblame, "cell")


def _profile_cell(shell: Any, line: str, cell: str) -> object:
    __tracebackhide__ = True
    from IPython.core.error import UsageError

    try:
        profiler, page = _profiler_for(line)
        statements, last = _compile(shell, cell)
        profiler.start()
    except SyntaxError as problem:
        raise problem.with_traceback(None) from None
    except click.exceptions.Exit:  # after --help
        return None
    except click.ClickException as problem:
        raise UsageError(f"{problem.format_message()} `%%torchblame?` lists them.") from None
    except TorchblameError as problem:
        raise UsageError(f"[{problem.id}] {problem.message}") from None
    try:
        exec(statements, shell.user_global_ns, shell.user_ns)
        value = eval(last, shell.user_global_ns, shell.user_ns)
    except BaseException as error:
        profiler.stop(error)
        raise
    else:
        profiler.stop()
    finally:
        with warning_only("summary-failed", "the report cannot be shown"):
            _show(shell, profiler, page)
    return value


def _profiler_for(line: str) -> tuple[profile, Path | None]:
    try:
        options = _COMMAND.make_context(_COMMAND.name, _words(line)).params
        if options["schedule"] and options["all_steps"]:
            raise ValueError("--schedule and --all-steps conflict. Give one of them")
        profiler = profile(
            options["out"] and os.path.expanduser(options["out"]),
            schedule="all" if options["all_steps"] else options["schedule"],
            emit_nvtx=options["nvtx"],
            **run.what_to_record(options),
        )
    except ValueError as error:
        raise TorchblameError("bad-option", f"{error}.") from None
    if page := options["html"] and Path(os.path.expanduser(options["html"])).absolute():
        check_file(page, Kind.PAGE, [])
    return profiler, page


def _words(line: str) -> list[str]:
    """As a shell reads them. shlex alone would take `runs/try#2` for a word and a comment."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    return list(itertools.takewhile(lambda word: not word.startswith("#"), lexer))


def _compile(shell: Any, cell: str) -> tuple[Any, Any]:
    """The cell's statements, and its value. Lines are numbered as the notebook shows them."""
    numbers = (
        cell_number(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe())
    )
    file = f"In[{next(filter(None, numbers), unique_name())}]"
    # The first line is the magic's own, and IPython drops the empty ones after it.
    skipped = 1 + cell[: len(cell) - len(cell.lstrip())].count("\n")
    text = "\n" * skipped + shell.transform_cell(cell)
    if shell.should_run_async(cell, transformed_cell=text):
        raise TorchblameError(
            "cell-awaits",
            "a cell magic cannot use `await`. Put the code under `with torchblame.profile():`.",
        )
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    tree = shell.transform_ast(shell.compile.ast_parse(text, file))
    ends_in_value = tree.body and isinstance(tree.body[-1], ast.Expr)
    value = ast.Expression(tree.body.pop().value) if ends_in_value else "None"
    return shell.compile(tree, file, "exec"), shell.compile(value, file, "eval")


def _show(shell: Any, profiler: profile, page: Path | None) -> None:
    """The report is made in a child process, since the kernel may yet fork workers."""
    if not hasattr(shell, "kernel"):
        print(profiler.summary(*(["--html", str(page)] if page else [])), end="")
        return
    with tempfile.TemporaryDirectory() as scratch:
        page = page or Path(scratch, "report.html")
        text = profiler.summary("--html", str(page))
        shown = {"text/plain": text, "text/html": framed(page.read_text(encoding="utf-8"))}
    shell.display_pub.publish(shown)
