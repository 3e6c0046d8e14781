"""Runs programs under torchblame the way a user does, and finds planted lines in the report."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from click.testing import CliRunner

ROOT = Path(__file__).parents[2]
TORCHBLAME = [sys.executable, "-m", "torchblame"]


def line_of(source, marker):
    """The number of the one line that ends with `# marker`."""
    [number] = [
        number
        for number, text in enumerate(source.splitlines(), 1)
        if text.rstrip().endswith(f"# {marker}")
    ]
    return number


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
    def __init__(self, folder, recorder):
        self.folder = Path(folder)
        self.recorder = recorder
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

    def python(self, *arguments, **options):
        return self.call(sys.executable, *arguments, **options)

    def torchblame(self, *arguments, **options):
        return self.call(*TORCHBLAME, *arguments, **options)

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
