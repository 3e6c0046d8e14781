"""Device analysis, on hand-written traces that stand in for a GPU. Times are microseconds."""

import pytest
from kineto_events import call, event, kernel, launch, op, step, write

import torchblame
from torchblame.analysis.device import merge_devices, reduce_device
from torchblame.analysis.link.linker import link
from torchblame.store.meta import ProcessMeta
from torchblame.store.schema import NONE
from torchblame.store.tables import process_from_rows

AUTOGRAD = 101


@pytest.fixture
def load(tmp_path):
    return lambda events: torchblame.load(write(tmp_path / "trace.json", events))


def micros(table, key, figure):
    sums = table.select(key, figure).group_by(key).sum().iter_rows()
    return {name: round(ms * 1000, 3) for name, ms in sums if ms}


def test_kernels_reach_lines_modules_operators_and_phases(load):
    run = load(
        [
            step(1, 0, 1000),
            call("train.py(1): main", 0, 1000),
            call("nn.Module: Net_0", 10, 300),
            call("net.py(5): forward", 11, 290),
            call("nn.Module: Heavy_0", 20, 100),
            call("net.py(20): heavy", 21, 90),
            op("aten::linear", 30, 60, seq=1),
            op("aten::mm", 35, 50, seq=1),
            launch(1, 40),
            op("aten::relu", 200, 20, seq=2),
            launch(2, 205),
            call("torch/_tensor.py(500): backward", 400, 300),
            op("MmBackward0", 450, 50, seq=1, backward=True, tid=AUTOGRAD),
            launch(3, 460, tid=AUTOGRAD),
            # The device lags by a whole step.
            kernel("gemm", 1, 2000, 300),
            kernel("relu", 2, 2300, 10),
            kernel("gemm", 3, 2310, 600),
            kernel("early", 99, 35, 70),
        ]
    )
    assert micros(run.lines, "line", "device_ms") == {20: 300, 5: 10, None: 70}
    assert micros(run.lines, "line", "device_backward_ms") == {20: 600}
    assert micros(run.modules, "path", "device_ms") == {"": 910, "Heavy_0": 900}
    assert micros(run.ops, "name", "device_ms")["aten::mm"] == 300
    assert micros(run.phases, "name", "device_ms") == {"forward": 310, "backward": 600, "other": 70}
    assert run.kernels.rows() == [("gemm", 2, 0.9), ("early", 1, 0.07), ("relu", 1, 0.01)]
    assert (run.device.unattributed_calls, run.device.unattributed_ms) == pytest.approx((1, 0.07))
    assert micros(run.device.launches, "op", "delay_ms")["aten::linear"] == 1955


def test_a_graphs_kernels_go_to_its_replay(load):
    run = load(
        [
            call("serve.py(3): replay", 0, 50),
            launch(1, 10, name="cudaGraphLaunch"),
            *(kernel(f"k{n}", 1, 20 + 10 * n, 10) for n in range(3)),
        ]
    )
    assert run.device.launches.select("line", "launches", "device_ms").rows() == [(3, 1, 0.03)]


def test_an_idle_gap_is_shared_among_the_lines_that_ran_in_it(load):
    device = load(
        [
            call("train.py(1): main", 0, 1200),
            launch(1, 0),
            kernel("a", 1, 0, 100),
            call("train.py(10): augment", 50, 650),
            call("train.py(20): log", 700, 300),
            launch(2, 995),
            launch(3, 1001),
            kernel("b", 2, 1000, 100),
            kernel("queued", 3, 1120, 80),
        ]
    ).device
    assert micros(device.gaps, "line", "idle_ms") == {10: 600, 20: 300}
    assert (device.busy_ms, device.idle_ms, device.starved_ms) == pytest.approx(
        (0.28, 0.92, 0.9), abs=1e-5
    )
    assert device.bound == "host"


def test_a_device_with_a_backlog_is_not_starved(load):
    device = load([launch(1, 0), op("aten::x", 0, 900), kernel("late", 1, 900, 100)]).device
    assert (device.bound, device.starved_ms) == ("device", 0.005)


def test_syncs_and_copies_are_on_their_lines(load):
    device = load(
        [
            call("train.py(1): main", 0, 2000),
            launch(1, 0),
            kernel("long", 1, 5, 895),
            call("train.py(30): log", 100, 900),
            op("aten::item", 110, 850),
            op("aten::_local_scalar_dense", 111, 840),
            launch(2, 120, 800, "cudaMemcpyAsync"),
            kernel("Memcpy DtoH (Device -> Pageable)", 2, 900, 10, cat="gpu_memcpy", bytes=4),
            launch(3, 925, 10, "cudaStreamSynchronize"),
            launch(4, 1200),
            kernel("next", 4, 1210, 700),
            launch(5, 1300, 650, "cudaDeviceSynchronize"),  # the profiler's own
        ]
    ).device
    columns = "line", "op", "calls", "wait_ms", "idle_ms"
    assert device.syncs.select(columns).rows() == [(30, "aten::item", 1, 0.81, 0.3)]
    assert device.copies.select("line", "total_ms", "bytes").rows() == [(30, 0.01, 4)]


def test_only_compute_on_the_same_device_hides_communication(load):
    run = load(
        [
            kernel("ncclAllReduce", 1, 0, 100, stream=20),
            kernel("RCCL_gather", 2, 80, 60, stream=21),
            kernel("gemm", 3, 10, 30),
            kernel("gemm", 4, 20, 30, stream=8),
            kernel("copy", 5, 60, 10, cat="gpu_memcpy"),
            kernel("gemm", 6, 0, 140, device=1),
        ]
    )
    figures = run.ranks.select("device_busy_ms", "comm_ms", "comm_overlap_ms").row(0)
    assert figures == pytest.approx((0.28, 0.14, 0.04))
    exposed = micros(run.device.collectives, "name", "exposed_ms")
    assert exposed == {"ncclAllReduce": 60, "RCCL_gather": 40}


def test_annotations_and_waits_on_the_device_are_not_work(load):
    over = [kernel("x", 9, 0, 5000, cat=cat) for cat in ("gpu_user_annotation", "cuda_sync")]
    run = load([*over, kernel("a", 1, 0, 2000), kernel("a", 2, 3000, 2000)])
    assert (run.device.busy_ms, run.kernels["total_ms"].sum()) == (4, 4)


def test_a_kernel_that_overruns_its_successors_is_flagged(load):
    later = [kernel("fine", n, 4000 * n, 1000) for n in (1, 2, 3)]
    run = load([step(1, 0, 20_000), kernel("stuck", 9, 1000, 2_000_000), *later])
    assert "kernel-overrun" in run.warnings["id"]
    assert run.summary.recorded_ms == pytest.approx(20, abs=1e-3)
    assert run.device.busy_ms == 6


def test_launches_without_kernels_are_not_an_idle_device(load):
    run = load([op("aten::mm", 0, 50), launch(1, 10)])
    assert "device-not-captured" in run.warnings["id"]
    assert (run.device, run.kernels, run.ranks["device_busy_ms"][0]) == (None, None, None)
    assert run.ops["device_ms"].to_list() == [None]


def test_some_kernels_missing(load):
    seen = [kernel("k", 1, 10, 5), kernel("k", 3, 50, 5)]
    run = load([launch(1, 0), launch(2, 20, name="cudaGraphLaunch"), launch(3, 40), *seen])
    assert "kernels-missing" in run.warnings["id"]


def test_the_external_id_is_not_trusted(load):
    decoy = event("cpu_op", "aten::decoy", 0, 5, args={"External id": 1})
    gemm = kernel("gemm", 1, 50, 10, **{"External id": 1})
    run = load([decoy, op("aten::mm", 10, 20), launch(1, 15), gemm])
    assert micros(run.ops, "name", "device_ms") == {"aten::mm": 10}


def test_a_live_recording_counts_kernels_by_their_launch_and_scales_to_all_steps():
    def step_row(n, recorded, device):
        return ("train", n, 1, 1000 * n, 1000 * n + 1000, "optimizer", 0, 0, 1, recorded, device)

    rows = {
        "names": [(0, "aten::mm"), (1, "cudaLaunchKernel"), (2, "gemm")],
        "sources": [("train.py", "", "")],
        "frames": [(0, "train.py", "main", 7, 0)],
        "stacks": [(0, NONE, 0, NONE)],
        "steps": [step_row(0, 0, 1), step_row(1, 1, 1), step_row(2, 1, 0)],
        "ops": [(1, 0, 0, 1000 * n + 100, 50, 0, NONE, 0, NONE, NONE, NONE) for n in range(3)],
        "launches": [(1, 1, 110, 10, 1), (1, 1, 1110, 10, 2)],
        "kernels": [(0, 7, 0, 2, 900, 600, 1, NONE), (0, 7, 0, 2, 1500, 700, 2, NONE)],
    }
    part = reduce_device(link(process_from_rows(ProcessMeta(id="a", recorder="native"), rows)))
    assert part.charges.select("stack", "device_ns").rows() == [(0, 1400)]
    assert [warning.id for warning in part.warnings] == ["device-scaled"]
    device = merge_devices([part.detail, None])
    assert (device.bound, device.busy_share, device.launches["line"][0]) == ("device", 1, 7)


@pytest.mark.parametrize(
    ("name", "communicates"),
    [
        ("void dpsk::ep::internode::dispatch<false, 4>(int4*)", True),
        ("void dpsk::ep::internode::combine<8>(int4*)", True),
        ("void deep_ep::intranode::cached_notify_combine<8>(void**)", True),
        ("dpsk::ep::internode::cached_notify(int)", True),
        ("void (anonymous namespace)::two_shot_all_reduce_kernel<c10::BFloat16, 16>(int)", True),
        ("void vllm::cross_device_reduce_1stage<__half, 8>(vllm::RankData*)", True),
        ("void tensorrt_llm::kernels::oneShotAllReduceKernel<float, 2>(Params)", True),
        ("void deep_ep::layout::get_dispatch_layout<256>(long*)", False),
        ("triton_poi_fused_all_reduce_add_0", False),
        ("void flash::softmax<flash::Allreduce<4>>(Params)", False),
        ("void at::native::small_gather_kernel(int)", False),
    ],
)
def test_communication_is_told_from_compute(load, name, communicates):
    assert load([kernel(name, 1, 0, 1000)]).device.comm_ms == communicates


def test_a_buckets_all_reduce_is_on_the_call_of_backward(load):
    def task(name, start, dur, **options):
        wrapper = op(f"autograd::engine::evaluate_function: {name}", start, dur, tid=AUTOGRAD)
        return wrapper, op(name, start + 1, 10, tid=AUTOGRAD, **options)

    run = load(
        [
            call("train.py(1): main", 0, 1000),
            call("nn.Module: Linear_0", 10, 100),
            call("net.py(5): forward", 11, 90),
            op("aten::mm", 20, 50, seq=1),
            call("torch/autograd/__init__.py(200): backward", 200, 700),
            *task("MmBackward0", 300, 50, seq=1, backward=True),
            launch(1, 303, tid=AUTOGRAD),
            *task("torch::autograd::AccumulateGrad", 400, 100),
            op("c10d::allreduce_", 420, 50, tid=AUTOGRAD),
            launch(2, 430, tid=AUTOGRAD),
            kernel("gemm", 1, 320, 40),
            kernel("ncclKernel_AllReduce", 2, 440, 500, stream=20),
        ]
    )
    assert micros(run.lines, "line", "device_backward_ms") == {5: 40, 1: 500}
    assert run.modules["device_ms"].to_list() == [0.04]
    assert run.device.collectives.select("line", "op").rows() == [(1, "c10d::allreduce_")]


def attention(*on_device):
    shapes = {"Input Dims": [[1, 8, 1024, 64]] * 3}
    fused = event("cpu_op", "aten::_scaled_dot_product_flash_attention", 0, 20, args=shapes)
    return [fused, op("aten::_flash_attention_forward", 5, 10), launch(1, 6), *on_device]


def test_a_rate_is_over_the_kernels_of_an_operator_and_its_children(load):
    [row] = load(attention(kernel("flash", 1, 30, 1000))).ops.drop_nulls("flops").to_dicts()
    assert row["flops_per_s"] == pytest.approx(4 * 8 * 1024**2 * 64 / 1e-3)


def test_launches_give_no_rate(load):
    run = load(attention())
    assert run.ops.drop_nulls("flops")["flops_per_s"].to_list() == [None]
    assert run.verdict.startswith("It is not known what limits")


def test_data_parallels_broadcast_has_advice_of_its_own(load):
    sent = [op("Broadcast", 0, 50), launch(1, 10), kernel("ncclKernel_Broadcast", 1, 20, 9000)]
    sent += [op("aten::item", 60, 9000), launch(2, 70, 8980, "cudaStreamSynchronize")]
    findings = load([step(1, 0, 10_000), *sent]).findings
    [finding] = findings.filter(id="exposed-comm").to_dicts()
    assert "DistributedDataParallel" in finding["fix"]
