"""The race between kernels, on a pretended GPU, and what `train.deterministic` asks for."""

import os
import types

import numpy as np
import pytest

from jaxtrain.data import open_training_data
from jaxtrain.engine.kernel_choice import FILE_NAME, choose_kernels
from jaxtrain.errors import InputError
from jaxtrain.job import devices, xla
from jaxtrain.job.team import ALONE, Team
from jaxtrain.kernels import attention_trials, selection
from jaxtrain.kernels.attention import NO_WINDOW, Use
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.grouped_matmul import BlockLoop
from jaxtrain.step import expert_choice, expert_trials
from tests.layouts import small_config

H100 = types.SimpleNamespace(platform="gpu", compute_capability="9.0", device_kind="H100")
EXPERTS = "model.experts=4 model.hidden=64 model.mlp=128 train.attention=cudnn"


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """`start` begins a run. Kernels take `seconds`, and those in `broken` fail their check."""
    gpu = types.SimpleNamespace(seconds={"cudnn": 2.0, "pallas": 1.0}, broken={}, timed=[])

    def seconds(kernel, use, ids):
        gpu.timed.append((use.rows, use.length) == ids.shape)
        return gpu.seconds[kernel.name]

    def start(settings="", team=ALONE):
        config = small_config("dp=1", f"train.precision=bf16 data.train=synthetic {settings}")
        usual = expert_choice.experts_for(config, [H100])[0].grouped_matmul
        choice = choose_kernels(config, [H100], open_training_data(config), usual, tmp_path, team)
        choice.remember()
        return (choice.grouped_matmul if config.model.experts else choice.attention).name, " ".join(choice.notices)

    monkeypatch.setattr(selection, "has_triton", lambda: True)
    monkeypatch.setattr(selection, "_build", lambda name: BlockwiseAttention(name))
    monkeypatch.setattr(selection, "_try_out", lambda name, use: gpu.broken.get(name))
    monkeypatch.setattr(attention_trials, "seconds", seconds)
    monkeypatch.setattr(expert_trials, "seconds", lambda kernel, product: gpu.seconds[kernel.name])
    monkeypatch.setattr(expert_choice, "_try_kernel", lambda *_: gpu.broken.get("mosaic"))
    gpu.start = start
    return gpu


def test_the_fastest_wins_and_stays_until_the_shapes_change(gpu):
    assert gpu.start() == ("pallas", "Attention for one micro-batch, timed: cudnn 2,000.00 ms, pallas 1,000.00 ms.")
    gpu.seconds["cudnn"] = 0.5
    assert gpu.start() == ("pallas", "") and gpu.timed == [True, True]
    name, notices = gpu.start("train.micro_batch=2")
    assert name == "cudnn" and "was pallas and is now cudnn" in notices


@pytest.mark.parametrize("record", [b"", b"[]", b'{"attention": 1}', b"\xff"])
def test_a_damaged_record_only_costs_another_race(gpu, tmp_path, record):
    (tmp_path / FILE_NAME).write_bytes(record)
    assert gpu.start()[0] == "pallas"


def test_a_kernel_that_fails_at_the_runs_size_is_passed_over(gpu):
    del gpu.seconds["pallas"]
    name, notices = gpu.start()
    assert name == "cudnn" and "At this run's size, the pallas attention kernel does not run" in notices


def test_the_slowest_rank_decides(gpu):
    slow_at_pallas = Team(0, 2, lambda value: [value, 3.0 if value == 1.0 else value])
    assert gpu.start(team=slow_at_pallas)[0] == "cudnn"


def test_a_kernel_that_fails_on_another_rank_is_used_on_none(gpu):
    def gather(value):
        is_verdict = isinstance(value[0], list) and "pallas" in value[0]
        return [value, [["cudnn", "blockwise"], ["Pallas broke."]] if is_verdict else value]

    assert gpu.start(team=Team(0, 2, gather)) == ("cudnn", "Pallas broke. Using cudnn attention.")


def test_a_deterministic_run_holds_no_race_and_never_changes_kernel_unasked(gpu):
    gpu.broken["cudnn"] = "is missing"
    assert gpu.start("train.deterministic=true")[0] == "pallas"
    gpu.broken.clear()
    assert gpu.start("train.deterministic=true train.micro_batch=2")[0] == "pallas"
    gpu.broken["pallas"] = "is missing"
    with pytest.raises(InputError, match=r"trained with pallas.*is missing\. train\.attention=cudnn would go on"):
        gpu.start("train.deterministic=true")
    assert gpu.start("train.deterministic=true train.attention=cudnn")[0] == "cudnn" and not gpu.timed


def test_a_record_of_attention_alone_still_binds_a_deterministic_run(gpu, tmp_path):
    (tmp_path / FILE_NAME).write_text('{"version": 1, "attention": "pallas", "occasion": "0"}')
    assert gpu.start("train.deterministic=true")[0] == "pallas"


@pytest.mark.parametrize("rows", ["", "data.seq_len=16384 train.micro_batch=2"], ids=["few rows", "many rows"])
@pytest.mark.parametrize(("winner", "loser"), [("mosaic", "block loop"), ("block loop", "mosaic")])
def test_the_experts_kernels_race_too(gpu, rows, winner, loser):
    gpu.seconds |= {winner: 1.0, loser: 2.0}
    name, notices = gpu.start(f"{EXPERTS} {rows}")
    assert name == winner and notices.startswith("Grouped matmul for one micro-batch, timed")
    gpu.seconds[loser] = 0.5
    assert gpu.start(f"{EXPERTS} {rows}") == (winner, "")
    assert gpu.start(f"{EXPERTS} {rows} model.mlp=192")[0] == loser


def test_experts_hold_no_race_in_fp8_or_a_deterministic_run_or_with_a_broken_kernel(gpu):
    gpu.seconds |= {"mosaic": 2.0, "block loop": 1.0}
    assert gpu.start(f"{EXPERTS} train.precision=fp8") == ("mosaic", "")
    assert gpu.start(f"{EXPERTS} train.deterministic=true") == ("mosaic", "")
    gpu.broken["mosaic"], gpu.seconds["mosaic"] = "is off", 0.5
    with pytest.raises(InputError, match=r"trained with mosaic grouped matmul.*train\.deterministic=false would go on"):
        gpu.start(f"{EXPERTS} train.deterministic=true")
    assert gpu.start(f"{EXPERTS} train.deterministic=false")[0] == "block loop"


def test_the_experts_are_timed_at_a_ranks_own_shapes():
    config, calls = small_config("ep=2,tp=2", f"{EXPERTS} model.layers=2 data.seq_len=32 train.micro_batch=1"), []

    class Watching(BlockLoop):
        def __call__(self, matmul, x, stacks, blocks, hidden_axis):
            calls.append((stacks[0].shape, hidden_axis))
            return super().__call__(matmul, x, stacks, blocks, hidden_axis)

    products = expert_choice.products_of(config)
    assert {product.rows for product in products} == {32 * config.model.top_k}
    assert list(products.values()) == [4, 2]
    assert all(expert_trials.seconds(Watching(), product) > 0 for product in products)
    assert calls == [((2, 64, 64), 1), ((2, 64, 64), 2)]


def test_timing_calls_the_kernel_at_the_shapes_given():
    shapes = set()

    class Watching(BlockwiseAttention):
        def forward(self, q, k, v, mask, options):
            shapes.add((q.shape, v.shape, mask.documents.keys.shape))
            return super().forward(q, k, v, mask, options)

    use = Use("float32", 8, 4, True, (5, NO_WINDOW), halo=4, rows=4, length=6)
    assert attention_trials.seconds(Watching(), use, np.ones((2, 24), np.int32)) > 0
    assert shapes == {((4, 6, 4, 8), (4, 10, 2, 4), (4, 10))}


@pytest.mark.parametrize(
    ("flags", "started", "refusal"),
    [("", False, None), ("--xla_gpu_deterministic_ops=false", False, "say otherwise"), ("", True, "already started")],
)
def test_deterministic_sets_its_flags_before_jax_starts_or_says_why_not(monkeypatch, flags, started, refusal):
    def connect(*_):
        raise ConnectionError(os.environ["XLA_FLAGS"])

    monkeypatch.setenv("XLA_FLAGS", flags)
    monkeypatch.setattr(xla, "has_started", lambda: started)
    monkeypatch.setattr(devices, "connect", connect)
    with pytest.raises(InputError if refusal else ConnectionError, match=refusal or "deterministic_ops=true"):
        devices.start(small_config("dp=1", "train.deterministic=true"), "gpu")
