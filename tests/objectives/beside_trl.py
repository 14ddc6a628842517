"""Whole runs beside TRL's trainers, from the same weights and rows: `make test-trl`.

Every step takes all rows, so their order does not matter. The later steps show that the updates agreed too.
"""

import datasets
import numpy as np
import pytest
import transformers
import trl

from jaxtrain.config import load_config
from jaxtrain.data import load_tokenizer
from jaxtrain.engine.loop import train
from jaxtrain.objectives import grpo, reward
from tests.data.helpers import write_rows
from tests.huggingface_models import save_model
from tests.training import column

STEPS, LR, EPS = 4, 1e-3, 1e-4
PROMPTS = ["2 + 2 =", "The sky is", "a", "Name a prime:"]
GOOD, BAD = [" 4", " blue today", " b", " 7 or 11"], [" five", " red", " not this one", " 8"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("model"), vocab_size=257, eos_token_id=256, bos_token_id=None)
    load_tokenizer("bytes").save(folder)
    return folder


def ours(folder, tmp_path, rows, batch, settings):
    common = f"model.init_from={folder} data.train={write_rows(tmp_path / 'a.jsonl', rows)} data.seq_len=64"
    common += f" data.packing=false data.shuffle=false train.global_batch={batch} train.steps={STEPS} train.log_every=1"
    common += f" train.precision=fp32 optimizer.lr={LR} optimizer.eps={EPS} optimizer.schedule=constant"
    common += " optimizer.warmup_steps=0 optimizer.weight_decay=0 optimizer.b2=0.999"
    return train(load_config(*common.split(), *settings.split(), mesh="dp=2,tp=2"), tmp_path / "run", quiet=True).out


def theirs(kind, folder, tmp_path, rows, batch, options, **more):
    arguments = getattr(trl, f"{kind}Config")(
        output_dir=str(tmp_path / "trl"),
        per_device_train_batch_size=batch,
        max_steps=STEPS,
        learning_rate=LR,
        adam_epsilon=EPS,
        lr_scheduler_type="constant",
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        model_init_kwargs={"dtype": "float32"},
        **options,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>", padding_side="left")
    data = datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{kind}Trainer")(
        str(folder), args=arguments, train_dataset=data, processing_class=tokenizer, **more
    )
    trainer.train()
    return trainer.state.log_history[:STEPS]


def assert_agree(out, history, loss):
    for own, name in (loss, "loss"), ("grad_norm", "grad_norm"):
        found, expected = column(out, own), [row[name] for row in history]
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["sigmoid", "ipo", "apo_zero"])
def test_pairs(folder, tmp_path, kind):
    rows = [{"prompt": a, "chosen": b, "rejected": c} for a, b, c in zip(PROMPTS, GOOD, BAD, strict=True)]
    out = ours(folder, tmp_path, rows, 4, f"train.objective=dpo train.dpo_loss={kind} train.dpo_beta=0.3")
    assert_agree(out, theirs("DPO", folder, tmp_path, rows, 4, {"beta": 0.3, "loss_type": [kind]}), "loss")


def test_unpaired(folder, tmp_path):
    rows = [{"prompt": a, "completion": b, "label": b in GOOD} for a, b in zip(PROMPTS * 2, GOOD + BAD, strict=True)]
    out = ours(folder, tmp_path, rows, 8, "train.objective=apo_unpaired train.dpo_beta=0.3")
    options = {"beta": 0.3, "loss_type": "apo_zero_unpaired"}
    assert_agree(out, theirs("KTO", folder, tmp_path, rows, 8, options), "loss")


@reward
def ascii_letters(row, reply):
    return sum(it.isascii() and it.isalpha() for it in reply)


@pytest.mark.parametrize("kl", [0, 0.2])
def test_grpo_on_the_same_samples(folder, tmp_path, monkeypatch, kl):
    sampled, answered = [], grpo._answered
    monkeypatch.setattr(grpo, "_answered", lambda *given: sampled.append(given[:2]) or answered(*given))
    rows, keys = [{"prompt": it} for it in PROMPTS], "grpo.group=4 grpo.max_tokens=40 grpo.temperature=0.8"
    out = ours(folder, tmp_path, rows, 16, f"train.objective=grpo grpo.reward=ascii_letters {keys} grpo.kl={kl}")
    assert len({len(it.ids) for _, replies in sampled for it in replies}) > 1

    def replay(_, trainer):
        prompts, replies = sampled[trainer.state.global_step]
        return {"prompt_ids": prompts, "completion_ids": [it.ids for it in replies], "logprobs": None}

    def rate(completions, **_):
        return [ascii_letters({}, it) for it in completions]

    options = {"beta": kl, "num_generations": 4, "max_completion_length": 40, "temperature": 0.8}
    history = theirs("GRPO", folder, tmp_path, rows, 16, options, reward_funcs=rate, rollout_func=replay)
    assert_agree(out, history, "objective")
