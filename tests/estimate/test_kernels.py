"""Single kernels whose cost is known by hand."""

import pytest

from jaxtrain.analysis.attention_stand_in import attended_pairs
from jaxtrain.analysis.estimate.routing import Routing
from jaxtrain.analysis.estimate.tally import CannotPrice
from tests.estimate.programs import MATMUL_TFLOPS, MI, SLOW_MEMORY, computation, matmul, parts, play


@pytest.mark.parametrize(
    ("dtype", "rows", "more", "seconds"),
    [
        ("bf16", 1024, "", 1),
        ("f8e4m3fn", 1024, "", 1 / 2.05),
        ("f32", 1024, "", 2),
        ("f32", 1024, "operand_precision={highest,highest}, ", 10),
        # 36 tiles of 128 × 256 take two waves on 32 cores. The best, 48 of 192 × 128, fill three quarters of two.
        ("bf16", 1152, "", 1.125 / 0.75),
    ],
)
def test_a_matmul_costs_its_flops_at_the_rate_of_its_type_and_waves(dtype, rows, more, seconds):
    line = matmul("y", "%main.x", "%main.w", f"bf16[{rows},1024]", more)
    main = computation("main", line, x=f"{dtype}[{rows},1024]", w=f"{dtype}[1024,1024]")
    tally = play(main, exact_matmul_tflops=MATMUL_TFLOPS / 10)
    assert parts(tally) == {"matmuls": pytest.approx(seconds)}
    assert tally.counts == {"kernels": 1, "flops": 2 * rows * 1024**2, "other_traffic_bytes": 0}


def test_a_matmul_can_be_bound_by_memory_and_reads_what_it_adds_to():
    assert play(computation("main", matmul("y")), **SLOW_MEMORY).seconds == pytest.approx(6)
    adding = matmul("y", out="f32[1024,1024]").replace('"beta":0', '"beta":1')
    assert play(computation("main", adding), **SLOW_MEMORY, kernel_us=5e5).seconds == pytest.approx(12.5)


def test_a_fused_batched_dot_counts_each_batch():
    dot = "%dot = bf16[4,512,512] dot(%f.x, %f.x), lhs_batch_dims={0}, lhs_contracting_dims={2}"
    main = computation("main", "%y = bf16[4,512,512] fusion(%main.mib), kind=kCustom, calls=%f")
    assert play(computation("f", dot, x="bf16[4,512,1024]"), main).counts["flops"] == 2 * 4 * 512 * 512 * 1024


@pytest.mark.parametrize(
    ("lines", "mib"),
    [
        (["%a = f32[1024,512] convert(%f.mib)", "%b = f32[1024,512] multiply(%a, %a)"], 1 + 2),
        (["%a = bf16[1,1024,512] dynamic-slice(%f.stack, %f.index)"], 1 + 1),
        (["%a = bf16[8,1024,512] dynamic-update-slice(%f.stack, %f.mib, %f.index)"], 1 + 1),
        (["%a = bf16[8192,512] bitcast(%f.stack)", "%b = bf16[2048,512] gather(%a, %f.index)"], 2 + 2),
        (["%a = bf16[8,1024,512] scatter(%f.stack, %f.index, %f.mib)"], 1 + 2),
        (["%a = bf16[1024,512] reduce(%f.stack)", "%b = (bf16[1024,512], bf16[1024,512]) tuple(%a, %a)"], 8 + 2),
    ],
)
def test_a_fusion_moves_only_the_bytes_that_it_touches(lines, mib):
    main = computation("main", "%y = bf16[1024,512] fusion(%main.mib), kind=kLoop, calls=%f")
    tally = play(computation("f", *lines, stack="bf16[8,1024,512]"), main, **SLOW_MEMORY)
    assert tally.counts["other_traffic_bytes"] / MI == pytest.approx(mib, abs=1e-4)
    assert parts(tally) == {"other kernels": pytest.approx(mib, abs=1e-4)}


@pytest.mark.parametrize(
    ("call", "width", "matmuls", "tflops"),
    [
        ('custom_call_target="stand_in_for_cudnn_attention_forward"', 64, 2, 365),
        ('custom_call_target="stand_in_for_cudnn_attention_backward"', 256, 5, 400),
        (
            'custom_call_target="__gpu$xla.gpu.triton", backend_config={name = "attention_key_gradients"}',
            128,
            20 / 7,
            297,
        ),
    ],
)
@pytest.mark.parametrize(
    ("scope", "pairs", "shares"),
    [
        ("step", 8192**2 / 2, {True: 1, False: 1}),
        (f"pairs_9/jvp(pairs_{2**23})/call", 2**23, {True: 0.75, False: 0.68}),
    ],
)
def test_attention_costs_the_pairs_that_attend(call, width, matmuls, tflops, scope, pairs, shares):
    """With the second label, a query has as many keys as in rows of 2,048, where the kernels are slower."""
    tflops *= shares["forward" in call]
    line = f'%y = bf16[8] custom-call(%main.q, %main.k, %main.k), metadata={{op_name="{scope}"}}, {call}'
    tally = play(computation("main", line, q=f"bf16[2,8192,8,{width}]", k=f"bf16[2,8192,2,{width}]"))
    flops = matmuls * 2 * (2 * 8) * pairs * width
    assert (tally.counts["flops"], tally.parts["attention"]) == pytest.approx((flops, flops / tflops / 1e12))


def test_a_window_costs_its_keys_and_one_block():
    assert attended_pairs(1024, 512, causal=False) == 1024 * 512
    windowed = 256**2 / 2 + 768 * 256
    assert attended_pairs(1024, 1024, True, [128]) == windowed
    assert attended_pairs(1024, 1024, True, [128, 2**30]) == (windowed + 1024**2 / 2) / 2
    assert attended_pairs(1024, 1024 + 256, True, [128]) == 1024 * 256


def grouped(out, operands, scope="rows_2048/grouped_matmul"):
    line = f'%y = {out} custom-call({operands}), custom_call_target="mosaic_gpu_v2", metadata={{op_name="{scope}"}}'
    return computation("main", line, x="bf16[8192,1024]", w="bf16[4,1024,1024]")


@pytest.mark.parametrize(
    ("out", "operands"), [("bf16[8192,1024]", "%main.x, %main.w"), ("bf16[4,1024,1024]", "%main.x, %main.x")]
)
def test_a_grouped_matmul_costs_its_real_rows_on_the_busiest_rank(out, operands):
    tally = play(grouped(out, f"%main.index, {operands}"), routing=Routing((1.2, 1.4)))
    seconds = 2 * (1 + 100 / 512) * (1 + 40 / 1024)  # 512 rows an expert and a depth of 1,024 are short of the peak.
    assert parts(tally) == pytest.approx({"grouped matmuls": seconds, "skewed routing": 0.3 * seconds}, abs=1e-5)
    assert tally.counts["flops"] == 2 * 2048 * 1024**2


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (computation("main", "%y = c64[8] fft(%main.mib)"), "the fft"),
        (computation("main", '%y = f32[8] custom-call(%main.mib), custom_call_target="my_kernel"'), "my_kernel"),
        (
            computation("f", "%c = f32[8] convolution(%f.mib)") + computation("main", "%y = f32[8] fusion(), calls=%f"),
            "conv",
        ),
        (
            computation("f", "%c = f32[8] negate(%f.mib)") + computation("main", "%y = f32[8] while(), body=%f"),
            "unknown length",
        ),
        (computation("main", matmul("y", "%main.x", "%main.x"), x="s8[8,8]"), "matmul of s8"),
        (grouped("bf16[8192,1024]", "%main.x, %main.w", "grouped_matmul"), "how many rows"),
    ],
    ids=lambda value: value[:16],
)
def test_an_operation_of_unknown_cost_is_refused(program, message):
    with pytest.raises(CannotPrice, match=message):
        play(program)
