import pytest

from jaxtrain import planner
from jaxtrain.errors import InputError


@pytest.mark.parametrize("name", planner.CLUSTERS)
def test_a_built_in_profile_survives_a_file(name, tmp_path):
    cluster = planner.load_cluster(name)
    planner.save_cluster(cluster, tmp_path / "new/ours.yaml")
    assert planner.load_cluster(tmp_path / "new/ours.yaml") == cluster
    assert cluster.name == name


def test_a_file_gives_only_what_differs_from_its_base(tmp_path):
    (tmp_path / "lab.yaml").write_text("base: H100\ngpus_per_node: 4\nnetwork:\n  cross_gbps: 12.5\n")
    cluster = planner.load_cluster(tmp_path / "lab.yaml")
    assert (cluster.name, cluster.gpus_per_node, cluster.network.cross_gbps) == ("lab", 4, 12.5)
    assert (cluster.network.node_gbps, cluster.peak_flops("bf16")) == (352, 989e12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: h100\nnetwork: {cross_gbs: 1}", "Did you mean network.cross_gbps"),
        ("base: h100\nnetwork: {cross_gbps: 0}", "network.cross_gbps=0"),
        ("base: h100\nefficiency: {matmul: 70}", "efficiency.matmul=0.7 would work"),
        ("base: h100\nkernels: {matmul_flops: 700}", "Did you mean kernels.matmul_tflops"),
        ("base: h101", "Did you mean h100"),
        ("base: h100\nversion: 4", "versions 1 to 3"),
        ("gpus_per_node: 4", "base: h100"),
        ("base: h100\ngpu: [", "line 2"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(text, message, tmp_path):
    (tmp_path / "lab.yaml").write_text(text)
    with pytest.raises(InputError, match=f"(?s)lab.yaml.*{message}"):
        planner.load_cluster(tmp_path / "lab.yaml")


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", ("h100", 79.1)),
        ("NVIDIA A100-SXM4-40GB", ("a100", 39.4)),
        ("NVIDIA A100 80GB PCIe", ("a100", 79.2)),
        ("NVIDIA H200", ("h200", 139.7)),
        ("NVIDIA H100 PCIe", None),
        ("NVIDIA GB200", ("gb200", 184.0)),
        ("NVIDIA B300 SXM6 AC", ("b300", 267.7)),
        ("NVIDIA GH200 480GB", ("gh200", 95.0)),
        ("NVIDIA GH200 144G HBM3e", None),
        ("NVIDIA H800", ("h800", 79.1)),
        ("NVIDIA H800 PCIe", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("cpu", None),
    ],
)
def test_a_device_gets_only_a_profile_with_its_own_peaks(kind, expected):
    cluster = planner.cluster_for_device(kind)
    assert (cluster and (cluster.name, cluster.gpu.memory_gib)) == expected


def test_kernel_rates_that_are_not_given_follow_the_data_sheet(tmp_path):
    (tmp_path / "lab.yaml").write_text("version: 1\nbase: a100\ngpu: {memory_gbps: 1675}")
    old = planner.load_cluster(tmp_path / "lab.yaml")
    assert (old.version, old.kernel_rates.memory_gbps, old.kernel_rates.multiprocessors) == (3, 1400, 108)
    assert old.kernel_rates.matmul_tflops == pytest.approx(720 * 312 / 989)
    planner.save_cluster(old.replace(kernels={"matmul_tflops": 250}), tmp_path / "tuned.yaml")
    with pytest.raises(InputError, match="was not written by jaxtrain"):
        planner.save_cluster(old, tmp_path / "lab.yaml")
    assert "version: 3" in (tmp_path / "tuned.yaml").read_text()
    rates = planner.load_cluster(tmp_path / "tuned.yaml").replace(gpu={"memory_gbps": 3350}).kernel_rates
    assert (rates.matmul_tflops, rates.memory_gbps, rates.kernel_us) == (250, 2800, 2.5)


def test_rates_that_are_not_given_follow_the_efficiencies_and_latencies():
    changes = {"efficiency": {"matmul": 0.35, "attention": 0.9}, "network": {"cross_latency_us": 30}}
    rates = planner.load_cluster("h100").replace(**changes, kernels={"grouped_matmul_tflops": 400}).kernel_rates
    assert (rates.matmul_tflops, rates.cudnn_forward_128_tflops, rates.cross_collective_us) == (360, 1000, 120)
    assert (rates.grouped_matmul_tflops, rates.memory_gbps, rates.node_collective_us) == (400, 2800, 20)
