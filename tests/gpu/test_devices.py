"""Only the devices that the program uses are touched, and each of them is covered."""

import pytest

pytestmark = pytest.mark.preloaded

PRODUCT_MS = 2 * 4096**3 / 20e9


def test_a_program_on_the_second_device_gets_no_context_on_the_first(simulator, either):
    either.write(
        """
        import ctypes, torch, torchblame
        with torchblame.profile("out"):
            model = torch.nn.Linear(4096, 4096).to("cuda:1")
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            x = torch.randn(4096, 4096, device="cuda:1")
            for _ in range(30):
                model(x).sum().backward()  # product
                optimizer.step()
        print(ctypes.CDLL(None).simgpu_has_context(0))
        """
    )
    assert either.python("train.py").stdout == "0\n"
    report = either.report()
    assert report.per_step("product", "device_ms") == pytest.approx(PRODUCT_MS, rel=0.05)
    assert report["steps"]["median_ms"] == pytest.approx(2 * PRODUCT_MS, rel=0.05)
    assert set(report["memory"]) == {"cpu", "cuda:1"}
    assert report["memory"]["cuda:1"]["parameters_bytes"] == 4 * 4096 * 4097


def test_data_parallel_has_both_devices_kernels_on_the_line_that_its_threads_ran(simulator, either):
    report = either.record(
        """
        import torch
        from torch import nn

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4096, 4096, bias=False)

            def forward(self, x):
                torch.cuda._sleep(10**7 * (1 + x.device.index))  # extension
                y = self.layer(x)  # product
                return y.sum(1)

        model = nn.DataParallel(Net().cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        x = torch.randn(2 * 4096, 4096, device="cuda")
        for _ in range(9):
            model(x).sum().backward()
            optimizer.step()
        """
    )
    assert report.per_step("extension", "device_ms") == pytest.approx(10 + 20, rel=0.05)
    assert report.per_step("product", "device_ms") == pytest.approx(2 * PRODUCT_MS, rel=0.05)
    # Backward also copies each gradient, which the sum has left as a view.
    copies_ms = sum(row["total_ms"] for row in report["kernels"] if "copy" in row["name"]) / 5
    backward_ms = report.per_step("product", "device_backward_ms") - copies_ms
    assert backward_ms == pytest.approx(2 * PRODUCT_MS, rel=0.05)
    assert report["steps"]["median_ms"] > 20 + 2 * PRODUCT_MS
    assert {"cuda:0", "cuda:1"} <= set(report["memory"])


@pytest.mark.preloaded(False)
def test_a_cpu_run_leaves_cuda_alone(either):
    report = either.record(
        """
        import os, torch
        w = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0)
        for step in range(10):
            w.sum().backward()  # sum
            optimizer.step()
        assert not torch.cuda.is_initialized()
        if os.fork() == 0:  # the driver refuses a child whose parent has touched it
            torch.ones(1, device="cuda")
            os._exit(0)
        assert os.wait()[1] == 0
        """
    )
    assert report.line("sum")["device_ms"] is None
