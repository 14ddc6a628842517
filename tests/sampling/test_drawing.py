"""Drawn tokens against the probabilities of transformers' own steps."""

import jax
import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from jax.sharding import Mesh, PartitionSpec

from jaxtrain.huggingface.configs.generation import Decoding, read_decoding
from jaxtrain.sampling.drawing import Drawing, Texts

VOCAB, DRAWS = 48, 40_000
LOGITS = 2 * np.random.default_rng(0).standard_normal(VOCAB).astype(np.float32)
SO_FAR = [*range(0, VOCAB, 3), 9]


def draw(how, logits=LOGITS, ranks=1, by_position=False):
    """Each draw has its own key, with consecutive numbers; or all have one key, at consecutive positions."""
    numbers = np.arange(DRAWS, dtype=np.uint32)
    keys = np.stack([numbers * (not by_position), 0 * numbers], 1)
    texts = Texts(np.tile(SO_FAR, (DRAWS, 1)), len(SO_FAR) + numbers.astype(np.int32) * by_position, keys)
    specs = {"in_specs": (PartitionSpec(None, "tp"), PartitionSpec(), PartitionSpec()), "out_specs": PartitionSpec()}
    mesh = Mesh(np.array(jax.devices()[:ranks]), ("tp",))
    run = jax.jit(jax.shard_map(Drawing(how, VOCAB, ("tp",)), mesh=mesh, check_vma=False, **specs))
    return jax.device_get(run(np.tile(logits, (DRAWS, 1)), texts, np.float32(how.temperature)))


def assert_follows(ids, expected):
    counts, is_likely = np.bincount(ids, minlength=VOCAB), expected * DRAWS > 5
    assert not counts[expected == 0].any()
    scaled = expected[is_likely].astype(np.float64) / expected[is_likely].sum(dtype=np.float64)
    assert scipy.stats.chisquare(counts[is_likely], scaled * counts[is_likely].sum()).pvalue > 1e-3


@pytest.mark.parametrize(
    "keys",
    [
        {"top_k": 0},
        {"temperature": 0.6, "top_p": 0.9, "top_k": 0},
        {"temperature": 2.0, "top_p": 0.6, "top_k": 20},
        {"top_k": 7, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"temperature": 1.5, "min_p": 0.2, "suppress_tokens": [3]},
    ],
    ids=str,
)
def test_frequencies_are_those_of_transformers_on_any_split(keys):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCAB, **sizes))
    settings, _ = model._prepare_generation_config(transformers.GenerationConfig(do_sample=True, **keys))
    steps = model._get_logits_processor(settings, len(SO_FAR), device="cpu")
    expected = steps(torch.tensor([SO_FAR]), torch.tensor(LOGITS)[None])[0].softmax(0).numpy()
    how = read_decoding(keys | {"do_sample": True}, 1, {})
    ids, log_probs = draw(how)
    assert_follows(ids, expected)
    np.testing.assert_allclose(log_probs, scipy.special.log_softmax(LOGITS / how.temperature)[ids], atol=1e-5)
    np.testing.assert_array_equal(draw(how, ranks=4)[0], ids)


def test_positions_draw_independently():
    ids, _ = draw(Decoding(temperature=1), np.zeros(VOCAB, np.float32), by_position=True)
    assert_follows(ids, np.full(VOCAB, 1 / VOCAB))
    assert scipy.stats.chisquare(np.bincount(ids[:-1] * VOCAB + ids[1:], minlength=VOCAB**2)).pvalue > 1e-3


@pytest.mark.parametrize("how", [Decoding(0), Decoding(1e-30), Decoding(1, top_p=1e-9), Decoding(1, top_k=1)], ids=str)
def test_the_extremes_take_the_likeliest(how):
    assert set(draw(how, LOGITS + 1000)[0]) == {LOGITS.argmax()}
