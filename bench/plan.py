"""`torchblame plan` from one small recording, against real runs at 8 times its batch.

A GPU's true peak is `torch.cuda.max_memory_allocated()` in a run without torchblame. torch counts
no CPU memory, so there it is the peak in that run's own recording.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torchblame
from bench.common import ROOT, print_table

CUDA_PYTHON = ROOT / ".venv-cuda/bin/python"
SIMULATOR = ROOT / "build/simulator/libcuda.so.1"
FACTOR = 8
# What is checkpointed, and the recorded batch on the CPU and on the GPU.
MODELS = {
    "MLP": ("blocks.*", 256, 2048),
    "convolutional": ("blocks.*", 4, 8),
    "distilgpt2": ("h.*", 2, 4),
}


class Program:
    def __init__(self, python, device, environment, folder):
        self.device = device
        self._folders = (str(Path(folder, f"{device}-{n}")) for n in itertools.count())
        command = [python, "-m", "bench.plan_program", device]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes)

    def _run(self, *case):
        print(json.dumps(case), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit(f"{case} failed"))

    def record(self, name, batch):
        self._run(name, folder := next(self._folders), batch, 5, [])
        return torchblame.load(folder)

    def measure(self, name, batch, checkpointed):
        """The peak's bytes, and a step's milliseconds."""
        folder = next(self._folders) if self.device == "cpu" else None
        steps = 1 if folder and name == "distilgpt2" else 5
        peak, step_ms = self._run(name, folder, batch, steps, checkpointed)
        return peak or torchblame.load(folder).memory.devices["cpu"].peak_bytes, step_ms


def compare(program, name, pattern, recorded):
    run, batch = program.record(name, recorded), FACTOR * recorded
    plain, plain_ms = program.measure(name, batch, [])
    larger = run.plan(batch=batch).predicted
    with_all = run.plan(batch=batch, checkpoint=pattern).predicted
    lowest, lowest_ms = program.measure(name, batch, with_all.checkpointed)
    largest = run.plan(memory=plain).max_batch
    limit = (plain + lowest) // 2
    suggested = run.plan(batch=batch, memory=limit).suggested
    fitted, _ = program.measure(name, batch, suggested.checkpointed if suggested else [])
    errors = [larger.peak_bytes / plain - 1, with_all.peak_bytes / lowest - 1]
    errors += [largest / batch - 1, fitted / limit - 1]
    met = abs(errors[0]) <= 0.05 and abs(errors[1]) <= 0.1 and errors[3] <= 0.01
    met &= largest <= batch * 1.01 and batch - largest <= max(1, 0.05 * batch)
    return [
        f"{recorded} to {batch}",
        f"{plain / 2**20:,.0f} MiB, {errors[0]:+.1%}",
        f"{lowest / 2**20:,.0f} MiB, {errors[1]:+.1%}",
        f"{with_all.added_ms:.1f} / {lowest_ms - plain_ms:.1f}",
        largest,
        f"{fitted / limit:.1%}",
        "yes" if met else "no",
    ]


def main():
    machines, rows = {"CPU": (sys.executable, "cpu", {})}, []
    if CUDA_PYTHON.exists() and SIMULATOR.exists():
        machines["simulated GPU"] = CUDA_PYTHON, "cuda", {"LD_PRELOAD": str(SIMULATOR)}
    else:
        print("bench.plan: the simulated GPU is skipped. `make test-gpu` builds it.")
    with tempfile.TemporaryDirectory() as folder:
        for machine, how in machines.items():
            program = Program(*how, folder)
            with program.process:
                for name, (pattern, on_cpu, on_gpu) in MODELS.items():
                    recorded = on_cpu if program.device == "cpu" else on_gpu
                    rows.append([f"{name}, {machine}", *compare(program, name, pattern, recorded)])
    header = ["model", "batch", "true peak, error (target 5%)", "checkpointed (target 10%)"]
    header += ["added ms, predicted / true", "largest batch in that peak"]
    header += ["suggested checkpoints' true peak, of the limit", "met"]
    print_table("Plans against real runs", header, rows)


if __name__ == "__main__":
    main()
