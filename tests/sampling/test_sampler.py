"""Batches of prompts on meshes, against transformers and against the trainer."""

import jax
import numpy as np
import pytest
import torch

from jaxtrain.config import load_config, resolve
from jaxtrain.errors import InputError
from jaxtrain.huggingface.configs.generation import Decoding
from jaxtrain.sampling.sampler import Demand, Sampler
from jaxtrain.sampling.scheduling import Request, Schedule
from jaxtrain.step.program import StepProgram
from tests.families.published import stored_weights
from tests.families.test_published import EVERYTHING
from tests.huggingface_models import FAMILIES, NEWER, save_model
from tests.layouts import place_weights, placed, random_weights, small_config
from tests.sampled import sample, working_on

KINDS = list(FAMILIES | NEWER)
USUAL = [("qwen3_5_moe_text", "tp=2,ep=2"), ("gemma4_text", "dp=1"), ("llama4_text", "dp=2"), ("gpt_oss", "dp=1")]


def requests_of(lengths, vocab, count=1):
    random = np.random.default_rng(0)
    return [
        Request(random.integers(0, vocab, n).tolist(), 5 + 3 * (row % 4), (0, row), count)
        for row, n in enumerate(lengths)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mesh"), [(k, m) for k in KINDS for m in ("dp=1", "dp=2,tp=2,ep=2")] if EVERYTHING else USUAL
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, kind, mesh):
    reference = save_model(tmp_path, kind, **({"original_max_position_embeddings": 128} if kind == "phi3" else {}))
    mesh = mesh if any(".experts." in name for name in reference.state_dict()) else mesh.replace(",ep=2", "")
    config = resolve(load_config(f"model.init_from={tmp_path}", "data.seq_len=64", mesh=mesh))
    requests = requests_of([1, 37, 2, 16, 9, 3, 21, 5, 17, 4, 6], 257)
    replies = sample(config, stored_weights(config.model), requests, Decoding(temperature=0), batch=4)
    for request, (reply,) in zip(requests, replies, strict=True):
        options = {"max_new_tokens": request.max_tokens, "do_sample": False, "eos_token_id": None}
        ids = torch.tensor([request.prompt])
        expected = reference.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert [*request.prompt, *reply.ids] == expected[0].tolist()


MODEL = "model.experts=4 model.layers=3 model.sliding_window=6 model.global_layers=[1] data.seq_len=160 lora.rank=2"
REQUESTS, HOW = requests_of([3, 140, 1, 12, 7, 9], 67, count=3), Decoding(temperature=1, top_p=0.95)


@pytest.fixture(scope="module")
def alone():
    config = small_config("dp=1", MODEL)
    return sample(config, random_weights(config), REQUESTS, HOW, stops=[5, 6, 7])


def ids_of(replies):
    return [[reply.ids for reply in group] for group in replies]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "settings", "options"),
    [
        ("dp=2,tp=2,cp=2,pp=2,ep=2", "parallel.zero=3", {"stays_sharded": True}),
        ("dp=1", "", {"batch": 2}),
        ("pp=2,tp=4", "parallel.schedule=interleaved parallel.tables=ends", {"batch": 4}),
        ("dp=2,cp=2", "parallel.zero=3", {}),
    ],
)
@pytest.mark.sampled(every=2)
def test_a_seed_gives_the_same_tokens_on_any_mesh_and_at_any_batch(alone, mesh, settings, options):
    config = small_config(mesh, f"{MODEL} {settings}")
    assert ids_of(sample(config, random_weights(config), REQUESTS, HOW, stops=[5, 6, 7], **options)) == ids_of(alone)


@pytest.mark.slow
def test_log_probabilities_are_the_trainers(alone):
    config = small_config("dp=1", f"{MODEL} train.global_batch=18")
    texts = [(request.prompt, reply) for request, group in zip(REQUESTS, alone, strict=True) for reply in group]
    assert {reply.finished for _, reply in texts} == {True, False} and len({str(it.ids) for _, it in texts}) > 12
    ids = np.array([np.pad([*prompt, *reply.ids], (0, 161 - len(prompt) - len(reply.ids))) for prompt, reply in texts])
    batch = {"inputs": ids[:, :-1], "targets": ids[:, 1:], "positions": np.tile(np.arange(160), (18, 1))}
    program = StepProgram(config)
    batch = placed(program, batch | {"segments": np.ones((18, 160))})
    scores = np.asarray(program.score(place_weights(program, random_weights(config)), batch, lambda row, it: it))
    for row, (prompt, reply) in zip(scores, texts, strict=True):
        np.testing.assert_allclose(reply.log_probs, row[len(prompt) - 1 :][: len(reply.ids)], atol=1e-4, rtol=0)


def test_a_prompt_is_prefilled_once_and_a_finished_reply_gives_up_its_slot():
    schedule = Schedule(requests_of([5, 3, 4], 9, count=2), ranks=1, slots=4, row=32, stretch=1)
    (first,) = schedule.admissions()
    assert first.prefill.is_token.sum() == 5 + 4 and first.prefill.used == [4]
    del schedule.holders[0], schedule.holders[3]
    (second,) = schedule.admissions()
    assert second.prefill.is_token.sum() == 3 and second.prefill.slots[0, :2].tolist() == [0, 3]


def test_a_windows_cache_has_its_size_and_memory_limits_the_slots():
    config = small_config("dp=1", MODEL)
    placement, working, _ = working_on(config, random_weights(config))

    def programs(free_bytes):
        return Sampler(placement, working, Demand(100, 400, 8, 1024), HOW, (), free_bytes=free_bytes).programs

    rings = jax.tree.leaves(jax.eval_shape(programs(1e9).blank)[1])
    assert sorted(ring.shape[2] for ring in rings) == [6, 6, 6, 6, 1024, 1024]
    assert (programs(1e9).slots, programs(1e6).slots) == (100, 4)
    with pytest.raises(InputError, match="the cache for texts of 1,024 tokens needs"):
        programs(1e5)
