"""Loops of CUDA graphs have steps, and their captures are never spoiled."""

import pytest

pytestmark = pytest.mark.preloaded

REPLAYS = """
import os, torch
x = torch.ones(8, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    torch.cuda._sleep(5 * int(os.environ["MS"]))
    x += 1
for _ in range(400):
    graph.replay()  # replay
torch.cuda.synchronize()
"""


def test_a_loop_of_replays_has_steps(either):
    report = either.record(REPLAYS)
    assert report["steps"]["seen"] == 400
    assert report["steps"]["median_ms"] == pytest.approx(5, rel=0.05)
    assert report.per_step("replay", "device_ms") == pytest.approx(5, rel=0.05)


def test_captures_survive_steps_that_end_inside_them_or_on_another_thread(either):
    report = either.record(
        """
        import os, threading, torch
        w, on_host = torch.ones(8, device="cuda", requires_grad=True), torch.ones(1)
        optimizer, other = torch.optim.SGD([w], lr=0), torch.optim.SGD([on_host], lr=0)

        def step():
            torch.cuda._sleep(5 * int(os.environ["MS"]))
            w.sum().backward()
            optimizer.step()

        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            step(), step(), step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            step()
            thread = threading.Thread(target=other.step)
            thread.start(), thread.join()
        for _ in range(100):
            graph.replay()  # replay
        """
    )
    assert report["steps"]["seen"] == 3 + 100
    assert report["steps"]["median_ms"] == pytest.approx(5, rel=0.05)
    assert report.line("replay")["device_ms"] > 0


def test_a_step_of_endless_replays_halts_the_recording_and_stops_the_tracer(simulator, either):
    report = either.record(
        """
        import ctypes, time, torch
        w, graph = torch.ones(8, device="cuda", requires_grad=True), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            torch.cuda._sleep(1)
            time.sleep(0.1)  # as long as a large graph takes
        optimizer, simulator = torch.optim.SGD([w], lr=0), ctypes.CDLL(None)

        for step in range(8):
            replays = 0
            while step == 4 and replays < 2000 and simulator.simgpu_is_tracing():
                graph.replay(), time.sleep(0.005)
                replays += 1
            print(replays or "", end="")
            w.sum().backward()  # sum
            optimizer.step()
        """
    )
    assert 10 < int(report.process.stdout) < 1000
    assert "step-too-large" in report.ids("warnings")
    assert report.line("sum")["device_ms"] > 0
