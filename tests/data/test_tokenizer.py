import json

import pytest
import tokenizers

from jaxtrain.data import load_tokenizer, prepare, tokenizer_spec
from jaxtrain.errors import InputError
from tests.data.helpers import config_for, documents_of, open_data, prose, stored, write_rows, write_tokenizer

GENERIC = "PreTrainedTokenizerFast"
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# As Qwen3's: only the last reply has a thinking block, so a shorter chat is no prefix of a longer one.
THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# As Mistral's: the system message moves to the last question, and there is no generation prompt.
MOVING_SYSTEM = (
    "{{ bos_token }}{% for m in messages[1:] %}{% if m.role == 'user' %}[INST] "
    "{% if loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
MARKED = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)
NO_END_TOKEN = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
# The first reply repeats the question, and the second is also a part of every header.
CHAT = [
    {"role": role, "content": content}
    for role, content in zip(
        ["system", "user", "assistant", "user", "assistant"],
        ["a dog", "naïve  東京", "naïve  東京", "red", "assistant"],
        strict=True,
    )
]


def chat_tokens(tmp_path, template, messages=CHAT):
    folder = write_tokenizer(tmp_path / "t", template)
    prepare(write_rows(tmp_path / "chat.jsonl", [{"messages": messages}]), tmp_path / "chat", folder)
    return stored(tmp_path / "chat")[0], stored(tmp_path / "chat", "labels")[0]


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (HEADERS, "naïve  東京<|end|>assistant<|end|>"),
        (THINKING, "naïve  東京<|end|><think></think>assistant<|end|>"),
        (MOVING_SYSTEM, " naïve  東京</s> assistant</s>"),
        (HEADERS.replace("<|end|>", "<|end|></s>"), "naïve  東京<|end|></s>assistant<|end|></s>"),
        (MARKED, "naïve  東京<|end|>assistant<|end|>"),
        (NO_END_TOKEN, "naïve  東京\n\nassistant\n\n</s>"),
    ],
    ids=["headers", "thinking", "moving system", "two end tokens", "marked", "no end token"],
)
def test_only_replies_and_their_end_tokens_carry_a_loss(tmp_path, template, trained):
    ids, labels = chat_tokens(tmp_path, template)
    reference = tokenizers.Tokenizer.from_file(str(tmp_path / "t" / "tokenizer.json"))
    assert reference.decode([label for label in labels if label != -100], skip_special_tokens=False) == trained
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
    assert ids.count(0) == ("bos_token" in template)


def test_a_tool_call_is_a_reply(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "<é>"}]}
    _, labels = chat_tokens(tmp_path, HEADERS, [CHAT[1], call, {"role": "tool", "content": "42"}])
    assert load_tokenizer(tmp_path / "t").decode(label for label in labels if label >= 0) == '[{"name": "<é>"}]'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "no assistant's token"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "not valid Jinja"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_serve_is_an_error(tmp_path, template, message):
    with pytest.raises(InputError, match=rf"chat\.jsonl, line 1: .*{message}"):
        chat_tokens(tmp_path, template)


def test_a_text_gets_one_start_token_and_an_end_token_and_is_never_cut(tmp_path):
    folder = write_tokenizer(tmp_path / "t")
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [prose(40), "cat"]
    expected = [[*reference.encode(text).ids, 1] for text in texts]
    reference.enable_truncation(5)
    reference.enable_padding(length=5)
    reference.save(str(folder / "tokenizer.json"))
    rows = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in [*texts, "<s>cat"]])
    assert documents_of(rows, tmp_path, folder / "tokenizer.json") == [*expected, expected[1]]


def test_bytes():
    tokenizer = load_tokenizer("bytes")
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.encode("é\0")) == (257, 256, [0xC3, 0xA9, 0])
    assert tokenizer.decode([0xC3, 0xA9, 256, 0xFF, 999]) == "é\ufffd"
    every = "".join(map(chr, range(0x800))) + "東🙂"
    assert tokenizer.encode_marked([every], [[]])[0][0].tolist() == list(every.encode())


def test_a_tokenizer_with_no_end_token_says_so(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 70000}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "words.json"))
    made = prepare(write_rows(tmp_path / "a.jsonl", [{"text": "a b"}]), tmp_path / "out", tmp_path / "words.json")
    assert stored(tmp_path / "out") == [[0, 70000]]
    assert "has no end token" in made["notes"][0]
    with pytest.raises(InputError, match=r"line 2: the tokenizer .* cannot encode"):
        documents_of(
            write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "c"}]), tmp_path, tmp_path / "words.json"
        )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone/tokenizer.json", "no such file"),
        ("tokenizer.model", "only tokenizer.json"),
        ("x.json", "not a tokenizer"),
    ],
)
def test_a_bad_tokenizer_is_named(tmp_path, name, message):
    for existing in ("tokenizer.model", "x.json"):
        (tmp_path / existing).write_text("{}")
    with pytest.raises(InputError, match=f"{name}: {message}"):
        load_tokenizer(tmp_path / name).encode("a")


def test_extra_special_tokens_are_saved_as_transformers_4_reads_them_too(tmp_path):
    (write_tokenizer(tmp_path / "t") / "tokenizer_config.json").write_text('{"extra_special_tokens": ["<|end|>"]}')
    load_tokenizer(tmp_path / "t").save(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved" / "tokenizer_config.json").read_text())
    assert (saved.get("extra_special_tokens"), saved["additional_special_tokens"]) == (None, ["<|end|>"])


def test_a_name_is_read_from_the_hub_cache(tmp_path, monkeypatch):
    import huggingface_hub.constants

    repository = tmp_path / "models--someone--tiny"
    folder = write_tokenizer(repository / "snapshots" / "abc", HEADERS)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load_tokenizer("someone/tiny").chat_prompt(CHAT) == load_tokenizer(folder).chat_prompt(CHAT)
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(InputError, match=r"someone/tiny: .* did not give its tokenizer_config\.json"):
        load_tokenizer("someone/tiny")


def test_a_store_brings_its_tokenizer_and_refuses_another(tmp_path):
    chat_tokens(tmp_path, HEADERS)
    store = tmp_path / "chat"
    assert tokenizer_spec(config_for(store)) == str(store / "tokenizer")
    assert open_data(store).tokenizer.fingerprint == load_tokenizer(tmp_path / "t").fingerprint
    (definition := tmp_path / "t" / "tokenizer.json").write_text(
        json.dumps(json.loads(definition.read_bytes()), indent=1)
    )
    assert open_data(store, tokenizer=tmp_path / "t").fingerprint == open_data(store).fingerprint
    others = {"bytes": "tokenizer", write_tokenizer(tmp_path / "u", HEADERS, seed=1): "tokenizer"}
    for other, what in (others | {write_tokenizer(tmp_path / "v", THINKING): "chat template"}).items():
        with pytest.raises(InputError, match=f"the store {store} was made with another {what}"):
            open_data(store, tokenizer=other)


@pytest.mark.slow
@pytest.mark.parametrize(
    "template", [HEADERS, THINKING, MARKED, "bytes"], ids=["headers", "thinking", "marked", "bytes"]
)
def test_transformers_reads_a_saved_tokenizer_and_agrees(tmp_path, template):
    from transformers import AutoTokenizer

    ours = load_tokenizer("bytes" if template == "bytes" else write_tokenizer(tmp_path / "t", template))
    ours.save(tmp_path / "saved")
    theirs, text = AutoTokenizer.from_pretrained(tmp_path / "saved"), prose(50)
    assert (ours.encode(text), ours.eos_id, ours.vocab_size) == (theirs.encode(text), theirs.eos_token_id, len(theirs))
    assert ours.decode(ours.encode(text)) == text
    assert ours.chat_prompt(CHAT[:2]) == theirs.apply_chat_template(CHAT[:2], add_generation_prompt=True)["input_ids"]
    theirs.save_pretrained(tmp_path / "again")
    assert load_tokenizer(tmp_path / "again").fingerprint == ours.fingerprint
    prepare(write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}]), tmp_path / "out", tmp_path / "saved")
    expected = theirs.apply_chat_template(CHAT, return_assistant_tokens_mask=template == MARKED)
    assert stored(tmp_path / "out") == [expected["input_ids"]]
    if template == MARKED:
        assert [int(label >= 0) for label in stored(tmp_path / "out", "labels")[0]] == expected["assistant_masks"]


def with_settings(folder, adds_start=True, **settings):
    definition = json.loads((write_tokenizer(folder) / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(definition | ({} if adds_start else {"post_processor": None})))
    named = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "LlamaTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    return load_tokenizer(folder)


@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize("add_bos_token", [False, True])
def test_add_bos_token_decides_and_a_saved_tokenizer_needs_no_such_switch(tmp_path, adds_start, add_bos_token):
    tokenizer = with_settings(tmp_path / "t", adds_start, add_bos_token=add_bos_token)
    assert tokenizer.encode("cat")[:-1] == [0] * add_bos_token
    tokenizer.save(tmp_path / "saved")
    plain = tokenizers.Tokenizer.from_file(str(tmp_path / "saved" / "tokenizer.json"))
    assert plain.encode("cat").ids == tokenizer.encode("cat")
    assert load_tokenizer(tmp_path / "saved").fingerprint == tokenizer.fingerprint
    # No release of transformers heeds it in the generic class, which earlier checkpoints name.
    generic = with_settings(tmp_path / "t", adds_start, add_bos_token=add_bos_token, tokenizer_class=GENERIC)
    assert generic.encode("cat")[:-1] == [0] * adds_start and generic.fingerprint in tokenizer.fingerprints


def test_no_cache_outlives_a_change_of_add_bos_token(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "cat"}])
    for add_bos_token in (False, True):
        with_settings(tmp_path / "t", add_bos_token=add_bos_token)
        assert open_data(path, tokenizer=tmp_path / "t").fingerprint["sources"]["train"]["tokens"] == 2 + add_bos_token


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"add_prefix_space": True, "tokenizer_class": "GPT2Tokenizer", "unk_token": "</s>"}, {}),
        ({"split_special_tokens": True}, {}),
        ({"additional_special_tokens": ["<new>"]}, {}),
        ({"extra_special_tokens": {"image_token": "<new>"}}, {}),
        ({}, {"added_tokens.json": {"<new>": 320}}),
        ({}, {"special_tokens_map.json": {"eos_token": "<|end|>"}}),
    ],
    ids=lambda value: " ".join(value),
)
def test_settings_and_older_files_are_heeded_as_in_transformers(tmp_path, settings, files):
    from transformers import AutoTokenizer

    with_settings(tmp_path, **{"tokenizer_class": GENERIC} | settings)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    ours, theirs, text = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path), "cat<new> the<|end|>"
    assert (ours.encode(text), ours.eos_id) == (theirs.encode(text), theirs.eos_token_id)
    ours.save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode(text) == ours.encode(text)
