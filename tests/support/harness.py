"""Runs programs under torchblame the way a user does, and finds planted lines in the report."""

import json
import math
import os
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from click.testing import CliRunner
from fork_server import preloaded_python

ROOT = Path(__file__).parents[2]
TORCHBLAME = [sys.executable, "-m", "torchblame"]
GLOO = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def line_of(source, marker):
    """The number of the one line that ends with `# marker`."""
    [number] = [
        number
        for number, text in enumerate(source.splitlines(), 1)
        if text.rstrip().endswith(f"# {marker}")
    ]
    return number


def assert_scheduled(recorded, count):
    """The default schedule's steps, and at most a window in 25 steps where the pace has shifted."""
    scheduled = [2, 3, 4, 5, 6, 66, 67, 68, 352, 353, 354]
    assert {step for step in scheduled if step < count} <= set(recorded), recorded
    places = [129, 130, 131, 289, 290, 291]  # a calm run leaves these windows out
    steered = set(recorded) - {*scheduled, *places}
    assert len(steered) <= 3 * math.ceil((count - 8) / 25), recorded
    assert min(steered, default=8) >= 8, recorded


def loopback():
    """The environment for ranks on this machine."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Report(dict):
    """The output of `report --json`."""

    source = ""
    script = "train.py"
    process = None  # the finished `torchblame run`
    project = None

    def rows(self, marker):
        number = line_of(self.source, marker)
        return [
            row
            for row in self["lines"]
            if row["line"] == number and Path(row["file"] or "").name == self.script
        ]

    def line(self, marker):
        rows = self.rows(marker)
        assert len(rows) == 1, f"{len(rows)} rows for `# {marker}`"
        return rows[0]

    def per_step(self, marker, key):
        return sum(row[key] or 0 for row in self.rows(marker)) / self["steps"]["recorded"]

    def module(self, path, root=None):
        [row] = [m for m in self["modules"] if m["path"] == path and root in (None, m["root"])]
        return row

    def named(self, section, name):
        [row] = [row for row in self[section] if row["name"] == name]
        return row

    def ids(self, section):
        return [row["id"] for row in self[section]]


class Project:
    """With `preloaded`, programs are forked from one import of torch: see fork_server.py."""

    def __init__(self, folder, recorder, preloaded=False):
        self.folder = Path(folder)
        self.recorder = recorder
        self.preloaded = preloaded
        self.out = self.folder / "out"
        self.source = ""

    def write(self, source, name="train.py"):
        source = textwrap.dedent(source)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source, encoding="utf-8")
        if name == "train.py":
            self.source = source
        return path

    def environment(self, extra=None):
        return {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "TORCHBLAME_RECORDER": self.recorder,
            **(extra or {}),
        }

    def call(self, *command, env=None, status=0, timeout=400, **options):
        """Run any command here. `status=None` accepts every exit status."""
        done = subprocess.run(
            [str(part) for part in command],
            cwd=self.folder,
            env=self.environment(env),
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )
        assert status is None or done.returncode == status, done.stdout + done.stderr
        return done

    @property
    def interpreter(self):
        return preloaded_python() if self.preloaded else [sys.executable]

    def python(self, *arguments, **options):
        return self.call(*self.interpreter, *arguments, **options)

    def torchblame(self, *arguments, **options):
        if arguments[:1] == ("run",):
            return self.python("-m", "torchblame", *arguments, **options)
        return self.call(*TORCHBLAME, *arguments, **options)

    def ranks(self, count, *arguments, env=None, **options):
        """`python ARGUMENTS` once for each rank, side by side, as if started by hand."""
        job = {**loopback(), **GLOO, "WORLD_SIZE": str(count), **(env or {})}

        def run(rank):
            return self.python(*arguments, env={**job, "RANK": str(rank)}, **options)

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(run, range(count)))

    def screen(self, *arguments):
        """What `report` prints, from this process."""
        from torchblame.cli.report import command

        result = CliRunner().invoke(command, [str(self.out), *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    def report(self, *arguments, path=None):
        """In this process, which saves a second each time. The verb has tests of its own."""
        from torchblame.cli.report import command

        options = ["--json", *map(str, arguments)]
        path = self.folder / (path or self.out)
        result = CliRunner().invoke(command, [str(path), *options], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        report = Report(strict_json(result.stdout))
        report.source, report.project = self.source, self
        return report

    def record(self, source, *flags, args=(), **options):
        """Write train.py, `torchblame run` it, and return its report."""
        self.write(source)
        done = self.torchblame("run", "--out", self.out, *flags, "train.py", *args, **options)
        report = self.report()
        report.process = done
        return report
