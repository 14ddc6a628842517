"""The grouped matmul kernels, and how a run chooses among them."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.kernels.blocks import sort_into_blocks
from jaxtrain.kernels.grouped_matmul import BlockLoop
from jaxtrain.kernels.matmul import matmul
from jaxtrain.kernels.mosaic_grouped_matmul import MosaicGroupedMatmul
from jaxtrain.parallel import exchange
from jaxtrain.step import expert_choice
from jaxtrain.step.expert_trials import grouped_disagreement
from jaxtrain.step.program import StepProgram
from tests.layouts import small_config, stacks_of

WIDE = "model.experts=64 model.hidden=128 model.mlp=64 train.precision=bf16 train.global_batch=64"


@pytest.mark.parametrize(("tuning", "stacks"), [("", 1), ("lora.rank=2", 0)])
def test_the_kernel_saves_the_tokens_that_arrive_only_if_the_experts_train(tuning, stacks):
    sizes = "model.layers=3 model.experts=4 model.hidden=64 model.mlp=128"
    config = small_config("ep=2", f"{sizes} train.precision=bf16 train.recompute=none {tuning}")
    program = StepProgram(config, experts=(expert_choice.ExpertMethods(expert_choice.mosaic_kernel(2)), []))
    assert [stack.shape for stack in stacks_of(program)].count((3, 8 * 16, 64)) == stacks


def test_rows_are_sorted_into_blocks_of_one_group():
    shuffle, blocks = sort_into_blocks(jnp.array([[2, 0], [3, 2], [2, 2]]), 3, 2, 6, 6)
    assert shuffle.slot_rc.tolist() == [[2, 0], [8, 3], [4, 5]]
    assert (blocks.group.tolist(), blocks.bounds.tolist()) == ([0, 2, 2, 3], [0, 1, 1, 3])
    assert shuffle.to_slots(jnp.array([[1.0], [2.0], [3.0]])).ravel().tolist() == [1, 0, 1, 2, 3, 3, 0, 0]
    slots = jnp.array([1, np.nan, 2, 4, 8, 16, np.nan, np.nan])[:, None]
    assert shuffle.to_rows(slots).ravel().tolist() == [3, 4, 24]


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="earlier interpreters have no tensor-core instructions")
def test_the_mosaic_kernels_agree_with_the_block_loop_in_the_interpreter():
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    kernel = MosaicGroupedMatmul(interpret=InterpretGPUParams(uninitialized_memory="nan"))
    assert grouped_disagreement(kernel, jnp.bfloat16, 128, 64, jax.devices()[:1]) is None


@pytest.mark.parametrize("groups", [2, 64])
def test_both_passes_lower_to_three_kernels_whatever_the_number_of_groups(groups):
    def both_passes(x, matrices, chosen):
        shuffle, blocks = sort_into_blocks(chosen, groups, 128, 256, 256)
        out, pull_back = jax.vjp(
            lambda *each: MosaicGroupedMatmul()(matmul, *each, blocks, 1), shuffle.to_slots(x), [matrices]
        )
        return out, pull_back(out)

    shapes = ((256, 128), jnp.bfloat16), ((groups, 128, 192), jnp.bfloat16), ((256, 1), jnp.int32)
    traced = jax.jit(both_passes).trace(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert (text.count("custom_call @mosaic_gpu"), text.count("stablehlo.while")) == (3, 0)


class ReadsUnusedBlocks(BlockLoop):
    def __call__(self, matmul, x, stacks, blocks, hidden_axis):
        every_block = blocks.bounds.at[-1].set(len(blocks.group))
        return super().__call__(matmul, x, stacks, dataclasses.replace(blocks, bounds=every_block), hidden_axis)


def test_the_trial_fails_a_kernel_that_reads_unused_blocks():
    assert "weight gradient is off" in grouped_disagreement(ReadsUnusedBlocks(), jnp.float32, 8, 8, jax.devices()[:2])


@pytest.mark.parametrize(
    ("capability", "mesh", "settings", "kernel", "method", "notice"),
    [
        ("9.0", "ep=8", "", "mosaic", exchange.ragged, None),
        ("8.0", "ep=8", "", "block loop", exchange.ragged, "needs a Hopper GPU"),
        ("9.0", "ep=8", "train.precision=fp32", "block loop", exchange.ragged, "needs train.precision=bf16"),
        ("9.0", "ep=8", "train.precision=fp8", "mosaic", exchange.ragged, "run in bf16"),
        ("9.0", "ep=2,tp=2", "", "block loop", exchange.ragged, "multiples of 64 on each GPU, not 32"),
        ("9.0", "ep=64", "", "mosaic", exchange.in_blocks, None),
        ("9.0", "dp=2,ep=4,cp=2", "", "mosaic", exchange.ragged, None),
        ("9.0", "ep=8,cp=2", "", "mosaic", exchange.in_blocks, None),
        ("9.0", "dp=4,ep=2,cp=3", "data.seq_len=24", "mosaic", exchange.in_blocks, None),
    ],
)
def test_a_gpu_gets_the_fastest_methods_that_apply(capability, mesh, settings, kernel, method, notice):
    config, kind = small_config(mesh, f"{WIDE} {settings}"), {"platform": "gpu", "compute_capability": capability}
    gpus = [types.SimpleNamespace(process_index=index // 8, **kind) for index in range(config.mesh.devices)]
    methods, notices = expert_choice.experts_for(config, gpus)
    assert (methods.grouped_matmul.name, methods.exchange) == (kernel, method)
    assert [notice in each for each in notices] == [True] * bool(notice)


@pytest.mark.slow
def test_methods_that_do_not_run_give_way_to_their_twins(monkeypatch):
    monkeypatch.setattr(expert_choice, "is_hopper", lambda device: True)
    monkeypatch.setattr(expert_choice, "GPU_PLATFORMS", ("cpu",))
    methods, notices = expert_choice.experts_for(small_config("ep=2", WIDE), jax.devices()[:2])
    assert (methods.grouped_matmul.name, methods.exchange) == ("block loop", exchange.in_blocks)
    assert ["does not run here" in each for each in notices] == [True, True]
