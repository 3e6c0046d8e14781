"""Long reads show progress on a terminal, and nowhere else."""

import os
import re
import select
import sys
import termios
import time

import pytest
from kineto_events import everything, write
from scenes import training

from torchblame import progress
from torchblame.cli import diff, export, report
from torchblame.errors import TorchblameError
from torchblame.reading import loading

ERASE = "\r\x1b[K"


class Terminal:
    def __init__(self):
        self.screen, device = os.openpty()
        self.stream = open(device, "w")  # noqa: SIM115
        self.text = ""

    def wait_for(self, wanted):
        """In what is written from now on."""
        start, deadline = len(self.text), time.monotonic() + 60
        while wanted not in self.text[start:]:
            assert time.monotonic() < deadline, f"no {wanted!r} in {self.text!r}"
            if select.select([self.screen], [], [], 1)[0]:
                self.text += os.read(self.screen, 4096).decode()

    def everything(self):
        print("<end>", end="", file=self.stream, flush=True)
        self.wait_for("<end>")
        return self.text.removesuffix("<end>")


@pytest.fixture
def attach(monkeypatch):
    """To be called inside the test, since pytest sets stderr after the fixtures."""
    terminal = Terminal()

    def attach(delay=0.0):
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setattr(sys, "stderr", terminal.stream)
        monkeypatch.setattr(progress, "DELAY_S", delay)
        monkeypatch.setattr(progress, "_REDRAW_S", 0.02)
        return terminal

    yield attach
    monkeypatch.undo()
    terminal.stream.close()
    os.close(terminal.screen)


@pytest.fixture(params=["recording", "trace"])
def path(request, tmp_path):
    if request.param == "recording":
        return str(training().save(tmp_path / "run"))
    write(tmp_path / "trace.json", everything())
    return str(tmp_path / "trace.json")


def test_each_verb_shows_it_and_erases_it(attach, path, tmp_path, monkeypatch, capsys):
    terminal = attach()

    def slow(function, label):
        def wait_then_call(*arguments):
            terminal.wait_for(label)
            return function(*arguments)

        return wait_then_call

    monkeypatch.setattr(loading, "merge", slow(loading.merge, "reading [=================== ] 99%"))
    monkeypatch.setattr(export, "_write", slow(export._write, "exporting ["))
    monkeypatch.setattr("gc.freeze", lambda: None)
    diff.command([path, path, "--json"], standalone_mode=False)
    report.command([path], standalone_mode=False)
    assert "reading" not in capsys.readouterr().out
    export.command([path, "--format=perfetto", f"--out={tmp_path}/out.json"], standalone_mode=False)
    *drawn, left = terminal.everything().split(ERASE)
    assert not any("\n" in line for line in drawn)
    assert left.startswith("torchblame: wrote")


def test_shares_nest(attach):
    terminal = attach()
    with progress.shown("working"):
        for size in progress.each([1, 3], weigh=lambda size: size):
            with progress.part(0, 0.8):
                progress.counter(10)(5)
                terminal.wait_for({1: "[==                  ] 10%", 3: "] 55%"}[size])
    figures = [int(share) for share in re.findall(r"(\d+)%", terminal.everything())]
    assert figures == sorted(figures)


def test_a_quick_read_shows_nothing(attach, path):
    terminal = attach(delay=600)
    loading.load(path)
    assert terminal.everything() == ""


@pytest.mark.parametrize("where", ["pipe", "dumb terminal", "background"])
def test_it_is_only_for_someone_who_is_watching(attach, monkeypatch, tmp_path, where):
    terminal = attach()
    with open(tmp_path / "log", "w") as log:
        if where == "pipe":
            monkeypatch.setattr(sys, "stderr", log)
        elif where == "dumb terminal":
            monkeypatch.setenv("TERM", "dumb")
        else:
            monkeypatch.setattr(os, "tcgetpgrp", lambda descriptor: os.getpgrp() + 1)
        with progress.shown("working"):
            time.sleep(0.1)
    assert terminal.everything() == (tmp_path / "log").read_text() == ""


def test_it_fits_a_narrow_terminal_and_is_gone_before_an_error(attach):
    terminal = attach()
    termios.tcsetwinsize(terminal.stream, (24, 30))
    with pytest.raises(TorchblameError), progress.shown("working"):
        terminal.wait_for("working")
        raise TorchblameError("planted", "planted")
    assert terminal.everything().endswith(ERASE)
    assert max(map(len, terminal.text.split(ERASE))) == 29
