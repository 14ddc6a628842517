import json

import jax
import pytest

from jaxtrain.diagnostics import diagnosis, measurements
from jaxtrain.diagnostics.diagnosis import ACROSS, WITHIN
from jaxtrain.diagnostics.kernel_timings import KernelTimings
from jaxtrain.diagnostics.measurements import TimedCollective
from jaxtrain.doctor import main
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.grouped_matmul import BlockLoop
from jaxtrain.planner import load_cluster

QUICK = ["--largest-mib", "0.001", "--cpu-devices", "3"]


def h100s(*tflops):
    common = {"kind": "NVIDIA H100 80GB HBM3", "precision": "bf16", "memory_gbps": 2680, "memory_gib": 73}
    return [
        common | {"rank": n // 2, "host": f"node{n // 2}", "device": n % 2, "tflops": speed}
        for n, speed in enumerate(tflops)
    ]


@pytest.mark.slow
def test_doctor_writes_a_profile_that_plan_reads(tmp_path, monkeypatch, capsys):
    from jaxtrain import plan

    monkeypatch.chdir(tmp_path)
    assert main([*QUICK, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [transfer["kind"] for transfer in report["transfers"]] == list(measurements.COLLECTIVES)
    assert all(transfer["correct"] and transfer["bus_gbps"] > 0 for transfer in report["transfers"])
    assert [device["device"] for device in report["devices"]] == [0, 1, 2]
    assert [path.name for path in tmp_path.iterdir()] == ["cluster.yaml"]
    profile = load_cluster("cluster.yaml")
    assert profile.gpus_per_node == 3 and "across nodes was not measured" in profile.source
    assert profile.network.node_gbps == pytest.approx(report["transfers"][1]["bus_gbps"], rel=1e-3)
    assert plan.main(["--gpus", "3", "--cluster", "cluster.yaml", "train.global_batch=6"]) == 0


@pytest.mark.slow
def test_a_wrong_collective_and_missing_storage_are_problems(tmp_path, monkeypatch, capsys):
    lossy = measurements.COLLECTIVES["all_reduce"]._replace(run=lambda x, axes, ranks: x)
    monkeypatch.setattr(measurements, "COLLECTIVES", {"all_reduce": lossy})
    assert main([*QUICK, "--storage", str(tmp_path / "missing"), "--out", str(tmp_path / "profile.yaml")]) == 1
    shown = capsys.readouterr().out
    assert "all_reduce (within a node) gave a wrong result" in shown and "missing: No such file" in shown


def test_a_users_own_profile_is_not_overwritten(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cluster.yaml").write_text("base: h100")
    assert main([]) == main(["--out", "."]) == main(["--out", "x", "--largest-mib", "0"]) == 2
    assert "would be overwritten" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "gbps"), [("all_reduce", 1.75), ("all_gather", 0.875), ("ppermute", 1)])
def test_bus_bandwidth_is_counted_as_nccl_does(kind, gbps):
    assert TimedCollective(WITHIN, kind, 8, 10**9, [0.5, 1.0], True).bus_gbps == gbps


def test_stragglers_are_named():
    links = [TimedCollective(WITHIN, "all_reduce", 2, 2**30, [0.02, 0.01], True)]
    assert diagnosis.find_stragglers(h100s(700, 690, 705, 350), links, ["node0", "node1"]) == [
        "device 1 of rank 1 on node1 multiplies at 50% of the median speed.",
        "the links inside node0 carry 50% of the median bandwidth.",
    ]
    assert diagnosis.find_stragglers(h100s(700, 660), [], ["node0"]) == []


def test_a_known_gpu_keeps_its_peak_and_gets_the_measured_shares():
    gathers = [
        TimedCollective(ACROSS, "all_gather", 4, size, [seconds], True)
        for size, seconds in ((4096, 6e-5), (10**9, 0.025))
    ]
    profile = diagnosis.make_profile(h100s(700, 593.4), gathers, per_node=2, nodes=4)
    assert (profile.gpu.tflops["bf16"], profile.efficiency.matmul, profile.efficiency.memory) == (989, 0.6, 0.8)
    assert (profile.network.cross_gbps, profile.network.cross_latency_us) == (30, 20)


def test_measured_rates_replace_the_assumed_ones_and_the_slowest_process_counts():
    inside = [
        TimedCollective(WITHIN, kind, 2, size, [seconds], True)
        for kind, size, seconds in (
            ("all_gather", 4096, 2e-5),
            ("all_gather", 10**9, 0.002),
            ("all_to_all", 10**9, 0.004),
        )
    ]
    kernels = [({"kernel_us": 3, "host_gbps": 40}, ["Pallas attention"]), ({"kernel_us": 2, "host_gbps": 45}, [])]
    profile = diagnosis.make_profile(h100s(700, 650), inside, 2, 1, kernels)
    measured = {"kernel_us": 3, "host_gbps": 40, "matmul_tflops": 650, "memory_gbps": 2680}
    assert profile.kernels.given() == measured | {"node_collective_us": 20, "all_to_all_share": 0.5}
    assert profile.kernel_rates.pallas_forward_64_tflops == 271 and "rates: Pallas attention." in profile.source


@pytest.mark.slow
def test_every_timing_yields_rates_that_a_profile_takes_or_says_that_it_did_not_run():
    timings = KernelTimings(jax.devices()[0], size=32)
    rates, failed = timings.measure()
    assert failed == ["grouped matmuls", "cuDNN attention", "Pallas attention"]
    rates |= timings.attention("cudnn", BlockwiseAttention()) | timings.grouped_matmul(BlockLoop())
    assert len(rates) == 11 and load_cluster("h100").replace(kernels=rates).kernels.given() == rates
