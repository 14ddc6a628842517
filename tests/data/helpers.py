"""Small files and tokenizers for the data tests."""

import functools
import itertools
import json
import random

import numpy as np
import tokenizers

from jaxtrain.config import load_config
from jaxtrain.data import load_tokenizer, open_training_data, prepare
from jaxtrain.data.store.token_store import open_store

SPECIAL = ["<s>", "</s>", "<|start|>", "<|end|>"]
WORDS = ["the", "a", "of", "cat", "dog", "runs", "naïve", "東京", "quickly,", "42", "it's", "red", "user", "assistant"]


def prose(words, seed=0):
    draw = random.Random(seed)
    return "".join(draw.choice(WORDS) + draw.choice(["\n", "\n\n", "  ", *" " * 9]) for _ in range(words)).strip()


@functools.cache
def _trained(style, seed):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = ["\n"]
    if style == "bytes":
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:  # As SentencePiece: a space goes before every text.
        normalizers = tokenizers.normalizers
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    text = prose(500, seed)
    tokenizer.train_from_iterator([text] if style == "bytes" else text.split(), trainer)
    processors = tokenizers.processors
    adds_start = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), adds_start])
    return tokenizer.to_str()


def write_tokenizer(folder, template=None, style="bytes", seed=0):
    """A BPE that adds a start token (id 0) and pads with its end token (id 1)."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_trained(style, seed), encoding="utf-8")
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "pad_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_byte_tokenizer(folder, template=None, special=(), added=()):
    """`bytes`, then the special tokens from 257 on, then those that are added without being special."""
    load_tokenizer("bytes").save(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>", "chat_template": template}))
    return folder


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_ids(path, documents):
    return write_rows(path, [{"input_ids": list(map(int, ids))} for ids in documents])


def numbered_documents(lengths, first=1):
    """Every token has its own id, so a test can tell where each one went."""
    return [part.tolist() for part in np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths)[:-1])]


def stored(folder, column="tokens"):
    (shard,) = open_store(folder)[0].shards
    ends = shard.ends_between(0, shard.stop).tolist()
    return [getattr(shard, column)[start:stop].tolist() for start, stop in itertools.pairwise([0, *ends])]


def documents_of(files, tmp_path, tokenizer=None, **options):
    prepare(files, tmp_path / "made", tokenizer, overwrite=True, **options)
    return stored(tmp_path / "made")


def as_bytes(*texts):
    return [[*text.encode(), 256] for text in texts]


def config_for(train, vocab=100_000, run=None, **data):
    data = {"train": train, "seq_len": 8} | data
    return load_config({"model": {"vocab": vocab}, "data": data, "train": {"global_batch": 4} | (run or {})})


def open_data(train, **settings):
    return open_training_data(config_for(train, **settings))


def joined(batches):
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def read_steps(data, steps, position=None, first=1):
    """The rows of so many steps as one batch, and the position after them."""
    batches, position = [], position or data.start()
    for step in range(first, first + steps):
        plan = data.plan(step, position)
        batches.append(plan.read(0, plan.rows))
        position = plan.next_position
    return joined(batches), position


def read_all(held_out, rows=3):
    return joined([read(0, rows) for read in held_out.batches(rows)])


def pairs(batch):
    """Each (input, target) that carries a loss, sorted."""
    has_loss = batch["targets"] != -100
    return sorted(zip(batch["inputs"][has_loss].tolist(), batch["targets"][has_loss].tolist(), strict=True))


def pairs_of(documents):
    return sorted(pair for ids in documents for pair in zip(ids, ids[1:], strict=False))  # noqa: RUF007


def marked(tokenizer, ids, labels):
    """The text, with « and » around whatever carries a loss."""
    runs = itertools.groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != -100)
    texts = ((has_loss, tokenizer.decode([token for token, _ in run], special_tokens=True)) for has_loss, run in runs)
    return "".join(f"«{text}»" if has_loss else text for has_loss, text in texts)


def marked_store(folder):
    tokenizer, documents = load_tokenizer(folder / "tokenizer"), stored(folder)
    labels = stored(folder, "labels") if (folder / "labels.int32").exists() else documents
    return [marked(tokenizer, *each) for each in zip(documents, labels, strict=True)]


def chat(*contents):
    """The user and the assistant take turns."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
