"""The prices of collectives and kernels, beside figures that others have published for H100s."""

from pathlib import Path

import pytest

from jaxtrain import planner
from jaxtrain.config import load_config
from jaxtrain.planner.hardware.collectives import collective_seconds, ragged_seconds
from jaxtrain.planner.hardware.rates import attention_tflops, grouped_share

H100, MIB = planner.load_cluster("h100"), 2**20


@pytest.mark.parametrize(
    ("kind", "mib", "ranks", "gbps"),
    [
        ("all_gather", 64, 8, 275),
        ("all_gather", 4096, 8, 352),
        ("all_gather", 64, 2, 208),
        ("all_gather", 4096, 2, 275),
        ("reduce_scatter", 64, 2, 152),
        ("reduce_scatter", 4096, 2, 205),
        ("reduce_scatter", 1024, 8, 285),
    ],
)
def test_inside_a_node_the_rate_follows_the_size_and_the_group(kind, mib, ranks, gbps):
    sent = mib * MIB * (ranks - 1) / ranks
    assert sent / collective_seconds(H100, kind, mib * MIB, ranks, ranks) / 1e9 == pytest.approx(gbps, rel=0.01)


@pytest.mark.parametrize(("ranks", "ms"), [(64, 0.15), (256, 0.56), (1024, 2.2)])
def test_across_nodes_a_ring_has_nccls_latency(ranks, ms):
    assert 1e3 * collective_seconds(H100, "all_gather", 1, ranks, 8) == pytest.approx(ms, rel=0.03)
    assert 1e3 * collective_seconds(H100, "all_gather", 1, ranks, 8, arrays=7) == pytest.approx(7 * ms, rel=0.03)


def test_one_update_a_peer_gets_two_percent_of_nvlink():
    assert 2**30 / ragged_seconds(H100, 2**30, updates=8) / 450e9 == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize(("length", "forward", "backward"), [(8192, 500, 400), (4096, 460, 352), (2048, 375, 272)])
def test_cudnn_is_slower_on_short_documents(length, forward, backward):
    found = [attention_tflops(H100.kernel_rates, "cudnn", way, 128, length / 2) for way in (True, False)]
    assert found == pytest.approx([forward, backward], rel=0.01)


@pytest.mark.parametrize(
    ("rows", "k", "n", "measured"),
    [(1024, 2048, 768, 541), (256, 7168, 2048, 440), (1024, 7168, 2048, 610), (2048, 2880, 2880, 582)],
)
def test_a_grouped_matmul_is_priced_near_its_speed_on_an_h100(rows, k, n, measured):
    priced = H100.kernel_rates.grouped_matmul_tflops * grouped_share(rows, k, n)
    assert priced == pytest.approx(measured, rel=0.11)


def test_a_million_tokens_split_over_many_gpus_are_priced_at_cudnns_rate():
    config = load_config(Path(__file__).parents[2] / "configs/llama3-8b-1m-context.yaml")
    named = config.replace(train={"attention": "cudnn"})
    assert planner.predict(config).step_time_s == planner.predict(named).step_time_s
