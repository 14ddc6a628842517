"""Windows under context parallelism: the same answer, for work and traffic that follow the window."""

import sys

import pytest

from jaxtrain import planner
from jaxtrain.engine.verification import compare
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.kernels.pallas_attention import PallasAttention
from jaxtrain.methods.attention import uses_of
from jaxtrain.methods.lineup import Lineup
from jaxtrain.parallel.traced.flops import keys_in_a_full_row
from jaxtrain.planner.costs import attention as attention_costs
from jaxtrain.step.program import StepProgram
from tests.kernels.cudnn_emulation import EmulatedCudnn
from tests.layouts import answer_of, awkward_batch, counts_of, placed, random_weights, small_config
from tests.parallel.test_pipeline import unwritten_memory_holds_nan  # noqa: F401
from tests.reference_model import reference_answer

ALTERNATING = "model.layers=4 model.global_layers=[1,2]"  # With pp=2, the stages always run layers of different kinds.
LONG_ROWS = "train.global_batch=1 parallel.zero=0 data.packing=false"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings", "kernel"),
    [
        ("cp=4", "model.sliding_window=2 data.packing=false", None),
        ("cp=4", "model.sliding_window=15", None),
        ("cp=2,pp=2", f"model.sliding_window=6 {ALTERNATING} parallel.schedule=zero_bubble", None),
        ("cp=2,pp=2", f"model.sliding_window=3 {ALTERNATING} parallel.context=all_gather train.recompute=full", None),
        (
            "cp=4",
            "model.sliding_window=6 parallel.context=all_gather data.packing=false",
            PallasAttention(True, (16, 8)),
        ),
        ("cp=2", "model.sliding_window=6 model.global_layers=[1]", EmulatedCudnn()),
    ],
)
@pytest.mark.sampled(every=2)
def test_matches_one_device(mesh, settings, kernel):
    config = small_config(mesh, settings)
    batch, weights = awkward_batch(config), random_weights(config)
    found = answer_of(StepProgram(config, lineup=kernel and Lineup(kernel)), batch, weights)
    verification = compare(mesh, found, reference_answer(config.model, weights, batch))
    assert verification.ok, str(verification)


def test_ring_bytes_follow_the_window_and_not_the_sequence():
    def moved(length, window):
        config = small_config("cp=4", f"{LONG_ROWS} data.seq_len={length} model.sliding_window={window}")
        return counts_of(config).bytes("ppermute", "cp")

    # Two layers and two pieces; keys and values go there twice, and their gradients come back.
    a_token = 2 * 2 * 3 * (2 * 2 * 8 * 4)
    assert [moved(64, 5), moved(512, 5), moved(64, 21)] == [4 * a_token, 4 * a_token, 20 * a_token]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp=1", "cp=4"])
def test_flops_a_token_follow_the_window_and_not_the_sequence(mesh):
    def a_token(length, window):
        config = small_config(mesh, f"{LONG_ROWS} data.seq_len={length} model.sliding_window={window}")
        return counts_of(config).flops * config.mesh.cp / length

    narrow = a_token(2**16, 2049)
    assert a_token(2**18, 2049) == pytest.approx(narrow, rel=0.05)
    assert 3 < a_token(2**18, 8193) / narrow < 4


@pytest.mark.slow
def test_mfu_counts_only_the_keys_attended():
    config = small_config("cp=2", "model.sliding_window=4 model.global_layers=[1] data.packing=false")
    program, batch = StepProgram(config), awkward_batch(config)
    full_rows = {key: value[:1].repeat(8, 0) for key, value in batch.items()}
    counted = program.gradients(program.init_weights(), placed(program, full_rows))[1]["keys_per_query"]
    by_hand = ((1 + 2 + 3 + 13 * 4) / 16 + 17 / 2) / 2
    assert float(counted) == keys_in_a_full_row(config.model, 16) == by_hand


@pytest.mark.slow
@pytest.mark.parametrize("context", ["ring", "all_gather"])
@pytest.mark.parametrize("window", [100, 700])
def test_the_planner_agrees_with_the_traced_step(context, window):
    settings = f"data.seq_len=4096 model.layers=3 model.global_layers=[1] model.sliding_window={window}"
    config = small_config("cp=4", f"{settings} parallel.context={context} train.global_batch=2")
    counted, predicted = counts_of(config), planner.predict(config)
    assert predicted.flops == pytest.approx(counted.flops, rel=0.01)
    assert predicted.collective_bytes == pytest.approx(sum(entry.bytes for entry in counted.collectives), rel=0.01)


@pytest.mark.parametrize("context", ["ring", "ulysses"])
def test_the_trials_are_given_the_shapes_that_the_step_calls_with(context):
    config = small_config("tp=2,cp=2", f"model.sliding_window=6 model.global_layers=[1] parallel.context={context}")
    calls = set()

    class Watching(BlockwiseAttention):
        def forward(self, q, k, v, mask, options):
            calls.add((q.shape, v.shape, mask.window and mask.window.sizes) if mask.causal else None)
            return super().forward(q, k, v, mask, options)

    StepProgram(config, lineup=Lineup(Watching())).trace_step()
    assert calls - {None} == {
        (
            (use.rows, use.length, use.heads, use.head_dim),
            (use.rows, use.halo + use.length, use.kv_heads, use.value_dim),
            use.window(0) and use.windows,
        )
        for use in uses_of(config)
    }


def test_a_plan_prices_and_names_attention_that_no_fused_kernel_takes(monkeypatch):
    from jaxtrain.config import load_config

    def plan(*settings):
        return planner.plan(load_config({"model": {"preset": "llama3-1b"}}, *settings), 1, top=1)

    fused, portable = plan("train.precision=bf16"), plan("train.precision=bf16", "train.attention=blockwise")
    assert fused.best.mfu > 0.4 and portable.best.step_time_s > 2 * fused.best.step_time_s and not fused.notices
    with_triton = plan("train.precision=fp32")
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    monkeypatch.setattr(attention_costs, "_contest_of", attention_costs._contest_of.__wrapped__)  # It remembers.
    without = plan("train.precision=fp32")
    assert without.best.step_time_s >= with_triton.best.step_time_s
    assert "No fused attention kernel applies" in str(without) and without.to_json()["notices"]
