"""A small tokenizer in the files of Llama 2, Mistral or Gemma."""

import json

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from tests.data.helpers import prose

SPECIAL = ["<unk>", "<s>", "</s>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
STYLES = {
    "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "llama 2": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "gemma": (normalizers.Replace(" ", "▁"), pre_tokenizers.Split(" ", "merged_with_previous")),
}


def write_sentencepiece(folder, style="mistral", template=None):
    """`tokenizer.model` is a stand-in, since nothing here reads it."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([prose(300), "▁ ▁"], tokenizers.trainers.BpeTrainer(vocab_size=60, show_progress=False))
    learnt = json.loads(learner.to_str())["model"]
    vocabulary = {piece: index for index, piece in enumerate([*SPECIAL, *BYTES, *learnt["vocab"]])}
    merges = list(map(tuple, learnt["merges"]))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = STYLES[style]
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    settings = roles | {"add_bos_token": True, "legacy": False, "model_max_length": 4096, "chat_template": template}
    settings["tokenizer_class"] = "GemmaTokenizer" if style == "gemma" else "LlamaTokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    (folder / "special_tokens_map.json").write_text(json.dumps(roles))
    (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\r\n\xff")
    return folder
