"""The grouped matmul kernels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from jaxtrain.engine.verification import compare
from jaxtrain.kernels.blocks import sort_into_blocks
from jaxtrain.kernels.grouped_matmul import BlockLoop
from jaxtrain.kernels.matmul import matmul
from jaxtrain.kernels.mosaic_grouped_matmul import MosaicGroupedMatmul
from jaxtrain.kernels.ragged_dot import RaggedDot
from jaxtrain.methods import expert_check
from jaxtrain.methods.lineup import Lineup
from jaxtrain.step.program import StepProgram
from tests.layouts import answer_of, awkward_batch, random_weights, small_config, stacks_of, tuned_answer


def grouped_disagreement(kernel, dtype, k, n, devices):
    return expert_check.grouped_disagreement(kernel, dtype, k, n, Mesh(devices, ("all",)), {})


@pytest.mark.parametrize(("tuning", "stacks"), [("", 1), ("lora.rank=2", 0)])
def test_the_kernel_saves_the_tokens_that_arrive_only_if_the_experts_train(tuning, stacks):
    sizes = "model.layers=3 model.experts=4 model.hidden=64 model.mlp=128"
    config = small_config("ep=2", f"{sizes} train.precision=bf16 train.recompute=none {tuning}")
    program = StepProgram(config, lineup=Lineup(grouped_matmul=MosaicGroupedMatmul(fp32_gradients=False)))
    assert [stack.shape for stack in stacks_of(program)].count((3, 8 * 16, 64)) == stacks


def test_rows_are_sorted_into_blocks_of_one_group():
    shuffle, blocks = sort_into_blocks(jnp.array([[2, 0], [3, 2], [2, 2]]), 3, 2, 6, 6)
    assert shuffle.slot_rc.tolist() == [[2, 0], [8, 3], [4, 5]]
    assert (blocks.group.tolist(), blocks.bounds.tolist()) == ([0, 2, 2, 3], [0, 1, 1, 3])
    assert shuffle.to_slots(jnp.array([[1.0], [2.0], [3.0]])).ravel().tolist() == [1, 0, 1, 2, 3, 3, 0, 0]
    slots = jnp.array([1, np.nan, 2, 4, 8, 16, np.nan, np.nan])[:, None]
    assert shuffle.to_rows(slots).ravel().tolist() == [3, 4, 24]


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


def test_a_librarys_ragged_dot_agrees_with_the_block_loop():
    assert grouped_disagreement(RaggedDot("xla"), jnp.float32, 16, 8, jax.devices()[:1]) is None


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "tuning"), [("ep=2,tp=2", ""), ("dp=2", "lora.rank=2 lora.targets=experts")])
def test_the_gradients_through_a_librarys_ragged_dot_match_one_device(mesh, tuning):
    config = small_config(mesh, f"model.experts=4 parallel.zero=3 {tuning}")
    program = StepProgram(config, lineup=Lineup(grouped_matmul=RaggedDot("xla")))
    batch, weights = awkward_batch(config), random_weights(config)
    found = compare(mesh, answer_of(program, batch, weights), tuned_answer(config, weights, batch))
    assert found.ok, str(found)
