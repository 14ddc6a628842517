"""Tuned on chats of several turns, with reasoning and tool calls, every type gives the whole reply, and stops."""

import functools

import peft
import pytest
import torch
import transformers
from transformers.utils.chat_template_utils import _compile_jinja_template

from jaxtrain.config import load_config
from jaxtrain.convert import convert
from jaxtrain.engine.loop import train
from jaxtrain.errors import InputError
from jaxtrain.families.registry import all_families
from jaxtrain.generate import generate
from tests.data.helpers import write_byte_tokenizer, write_rows
from tests.families.chat_formats import FORMATS
from tests.huggingface_models import EAGER, load_model, save_model

CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CALL_AS_TEXT = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
TUNINGS = {"full": "optimizer.lr=0.01", "lora": "optimizer.lr=0.01 lora.rank=8 lora.targets=*"}


def conversation(reasons_apart, call, length):
    """Each length has its own first question. Where the template has no place for reasoning, it is text."""

    def reply(reasoning, text, **more):
        if reasons_apart:
            return {"role": "assistant", "content": text, "reasoning_content": reasoning, "thinking": reasoning, **more}
        return {"role": "assistant", "content": text and f"({reasoning}){text}", **more}

    return [
        {"role": "user", "content": str(length)},
        reply("HM", "YES"),
        {"role": "user", "content": "b"},
        reply("AH", "" if reasons_apart else None, tool_calls=[call]),
        {"role": "tool", "content": "7"},
        reply("OK", "SVN"),
    ][:length]


def test_every_built_in_type_has_a_format():
    built_in = (family for family in all_families().values() if family.is_built_in)
    assert {kind.name for family in built_in for kind in family.model_types} == FORMATS.keys()


def save_published(folder, kind):
    """The tokens that it does not name as stops have never been trained."""
    form = FORMATS[kind]
    stops = [256, *(257 + form.special.index(token) for token in form.stops)]
    changes = {"final_logit_softcapping": 30.0} if kind.startswith("gemma") else {}
    changes |= {"original_max_position_embeddings": 128} if kind == "phi3" else {}
    changes |= {"vocab_size_per_layer_input": 257 + len(form.special)} if kind == "gemma4_text" else {}
    model = save_model(folder, kind, vocab_size=257 + len(form.special), eos_token_id=stops, **changes)
    for table in (model.get_input_embeddings(), model.lm_head) if not form.stops else ():
        table.weight.data[257:] = table.weight.data[:256].mean(0)
    model.save_pretrained(folder, max_shard_size="40KB")
    write_byte_tokenizer(folder, form.template, form.special)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Unsupported layer type", "ignore:Model has `tie_word")
@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.sampled(every=2 * len(FORMATS))
def test_a_tuned_model_gives_the_whole_reply_and_stops(tmp_path, kind, tuning):
    form, run = FORMATS[kind], tmp_path / "run"
    call = CALL_AS_TEXT if kind == "deepseek_v3" else CALL
    chats = [conversation(form.prints_reasoning, call, length) for length in (2, 4, 6)]
    save_published(tmp_path / "base", kind)
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    settings = f"model.init_from={tmp_path}/base data.train={rows} data.packing=false train.global_batch=3 "
    settings += f"train.steps=120 train.log_every=120 optimizer.weight_decay=0 {TUNINGS[tuning]}"
    train(load_config(*settings.split()), run, quiet=True)
    convert(run, tmp_path / "out")
    models = [load_model(tmp_path / "out")]
    if tuning == "lora" and kind == "nemotron_h":
        with pytest.raises(InputError, match=r"PEFT loads no adapter for .*out_proj"):
            convert(run, tmp_path / "adapter", adapter=True)
    elif tuning == "lora":
        convert(run, adapter := tmp_path / "adapter", adapter=True)
        models.append(peft.AutoPeftModelForCausalLM.from_pretrained(adapter, **EAGER))
        if (adapter / "generation_config.json").exists():
            models[-1].base_model.model.generation_config = transformers.GenerationConfig.from_pretrained(adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    # Not apply_chat_template, which takes out a null content.
    render = functools.partial(_compile_jinja_template(tokenizer.chat_template).render, eos_token=tokenizer.eos_token)
    for messages, parts in zip(
        chats, (["HM", "YES"], ["AH"] * form.prints_reasoning + ['"x": 1'], ["OK", "SVN"]), strict=True
    ):
        prompt, whole = render(messages=messages[:-1], add_generation_prompt=True), render(messages=messages)
        ours = (
            generate(run, "2", chat=True, temperature=0) if len(messages) == 2 else generate(run, prompt, temperature=0)
        )
        assert ours["finished"] and ours["prompt_ids"] == tokenizer.encode(prompt)
        text = tokenizer.decode(ours["ids"])
        # The template may drop earlier reasoning once this reply is there, so only the prompt's end is compared.
        _, found, rest = whole.rpartition(prompt[-8:] + text)
        assert found and all(part in text for part in parts), text
        for model in models:
            made = model.generate(torch.tensor([ours["prompt_ids"]]), max_new_tokens=100, do_sample=False)
            *reply, stop = made[0, len(ours["prompt_ids"]) :].tolist()
            assert reply == ours["ids"]
            assert rest.startswith(tokenizer.decode([stop])) if rest else stop in model.generation_config.eos_token_id
