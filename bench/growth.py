"""How far the training process's memory grows in a long run: `python -m bench.growth`."""

import tempfile

from bench.common import TORCHBLAME, print_table, run


def growth(label, workload, steps, *flags):
    with tempfile.TemporaryDirectory() as out:
        program = ["-m", "bench.program", workload, steps, "watching_memory"]
        grown = int(run(*TORCHBLAME, "run", "--out", out, *flags, *program).stdout)
    return [label, f"{grown / 1e6:.0f} MB", "50 MB"]


def main():
    rows = [
        growth("100,000 steps", "linear", 100_000),
        growth("100,000 steps, `--all-steps`", "linear", 100_000, "--all-steps"),
        growth("one step of 10 million operators, `--all-steps`", "tiny", 10_000, "--all-steps"),
    ]
    print_table("Growth of the training process's resident memory", ["", "highest", "target"], rows)


if __name__ == "__main__":
    main()
