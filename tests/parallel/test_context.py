import functools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxtrain.kernels.attention import Options
from jaxtrain.kernels.blockwise_attention import BlockwiseAttention
from jaxtrain.parallel.context import attention
from tests.layouts import assert_matches, awkward_batch, counts_of, small_config, temp_bytes

VARIANTS = ["ring", "all_gather", "ulysses"]


def attend_across(cp, variant, q, k, v, ids, kernel=None):
    order, spec = attention.zigzag_order(q.shape[1], cp), PartitionSpec(None, "cp")
    attend = functools.partial(
        attention.attend, kernel or BlockwiseAttention(), variant, window=None, options=Options(), sinks=None
    )
    mesh = Mesh(jax.devices()[:cp], ("cp",))
    sharded = jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
    return lambda k: np.asarray(sharded(*(x[:, order] for x in (q, k, v, ids))))[:, np.argsort(order)]


@pytest.mark.parametrize("variant", [pytest.param(v, marks=[] if v == "ring" else pytest.mark.slow) for v in VARIANTS])
def test_each_variant_matches_one_device(variant):
    assert_matches(small_config("cp=4", f"parallel.context={variant}"))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_ranks_whose_whole_slice_is_padding(variant):
    config = small_config("cp=4", f"parallel.context={variant} " + "model.experts=4" * (variant == "ring"))
    real = np.arange(16) < 2
    batch = {
        key: np.where(real, value, -100 if key == "targets" else 0) for key, value in awkward_batch(config).items()
    }
    assert_matches(config, batch)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_document_never_sees_the_one_before(variant):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 32, 4, 8), np.float32)
    first = np.arange(32) < 13
    attend = attend_across(4, variant, q, k, v, np.where(first, 1, 2)[None])
    before, after = attend(k), attend(np.where(first[:, None, None], 50 * k, k))
    np.testing.assert_array_equal(before[:, ~first], after[:, ~first])
    assert not np.allclose(before[:, first], after[:, first])


def test_every_rank_does_the_same_causal_work_and_none_on_masked_blocks():
    pairs = [[] for _ in range(4)]

    class Counting(BlockwiseAttention):
        def forward(self, q, k, v, mask, options):
            # The document ids here are the positions, so the kernel can tell which pairs it was given.
            def record(rank, queries, keys):
                visible = queries[0][:, None] >= keys[0]
                assert mask.causal or visible.all()
                pairs[int(rank)].append(visible.sum())

            jax.debug.callback(record, jax.lax.axis_index("cp"), *mask.documents)
            return super().forward(q, k, v, mask, options)

    x = np.ones((1, 64, 1, 2), np.float32)
    attend_across(4, "ring", x, x, x, np.arange(64)[None], Counting())(x)
    jax.effects_barrier()
    assert list(map(sum, pairs)) == [64 * 65 // 2 // 4] * 4


@pytest.mark.slow
def test_ring_memory_does_not_grow_with_cp():
    two, sixteen = (
        temp_bytes(small_config(f"cp={cp}", f"data.seq_len={512 * cp} train.global_batch=1 model.layers=4"))
        for cp in (2, 16)
    )
    assert sixteen == pytest.approx(two, rel=0.25)


def test_bytes_follow_the_playbook():
    def moved(variant, kind):
        settings = f"parallel.context={variant} parallel.zero=0 data.packing=false model.kv_heads=4"
        return counts_of(small_config("cp=4", settings)).bytes(kind, "cp")

    keys = 2 * 4 * 8 * (16 // 4) * 32  # A rank's keys, or queries, over both layers.
    # Keys and values make cp − 1 hops in each pass, and their gradients cp.
    assert moved("ring", "ppermute") == 2 * keys * (3 + 3 + 4)
    assert moved("all_gather", "all_gather") == 2 * moved("all_gather", "reduce_scatter") == 2 * 2 * keys * 4
    assert moved("ulysses", "all_to_all") == 2 * 4 * keys
