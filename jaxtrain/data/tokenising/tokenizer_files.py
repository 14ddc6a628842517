"""Finds, reads and writes the files that define a Hugging Face tokenizer."""

import contextlib
import functools
import json
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from jaxtrain.errors import InputError, as_bad_input
from jaxtrain.files.paths import expand_home
from jaxtrain.files.reading.json_file import read_json
from jaxtrain.files.reading.opening import read_text
from jaxtrain.huggingface.hub import cache
from jaxtrain.settings.data import PLAIN_TEMPLATE
from jaxtrain.text import short_hash

MAX_BYTES = 256 << 20
DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates"
TOOL_USE = "tool_use"
_OLDER_FORMS = ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
# Mistral's own form, which implies a chat format and can take no added token.
TEKKEN = "tekken.json"
# The vocabulary in the forms that other programs read.
OTHER_FORMS = (*_OLDER_FORMS, "merges.txt", TEKKEN)
_BESIDE = (SETTINGS, _TEMPLATE, "chat_template.json", "special_tokens_map.json", "added_tokens.json", *OTHER_FORMS)
# In a folder that jaxtrain saved: those files as they came in.
ORIGINALS = "originals"
_SWITCHES = ("add_bos_token", "add_prefix_space")
GENERIC_CLASS = "PreTrainedTokenizerFast"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
CONVERT = "AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER) in transformers writes one."
_TEMPLATE_FILES = (".jinja", ".jinja2", ".j2", ".json", ".txt")
_TEMPLATE_FORMS = f"Give a Jinja file, the folder or Hub name of a tokenizer that has a template, or {PLAIN_TEMPLATE}."

_BYTE_END = "<|endoftext|>"
_BYTE_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class TokenizerFiles:
    definition: str
    settings: dict[str, Any]
    chat_template: str | None
    model_eos_id: int | None = None
    named_templates: dict[str, str] = field(default_factory=dict)
    """Those beside the default one."""
    spec: str | None = None
    """Where they were read from."""

    @property
    def special_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like."""
        tokens = {key: value for key, value in self.settings.items() if key.endswith("_token")}
        texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in tokens.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str) and text}

    @property
    def added_tokens(self) -> list[dict[str, Any]]:
        """In the order of their ids, each as the arguments of `tokenizers.AddedToken`."""
        by_id = self.settings.get("added_tokens_decoder")
        by_id = by_id if isinstance(by_id, dict) else {}
        tokens = (by_id[key] for key in sorted(by_id, key=lambda digits: (len(digits), digits)))
        return [
            {"content": token["content"]} | {flag: bool(token[flag]) for flag in (*_FLAGS, "special") if flag in token}
            for token in tokens
            if isinstance(token, dict) and isinstance(token.get("content"), str)
        ]

    @property
    def extra_special_tokens(self) -> list[str]:
        """Those with no role such as `bos_token`. `transformers` 4 and 5 keep them under different keys."""
        found = [self.settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens")]
        listed = [each.values() if isinstance(each, dict) else each for each in found if isinstance(each, dict | list)]
        texts = (token.get("content") if isinstance(token, dict) else token for each in listed for token in each)
        return [text for text in texts if isinstance(text, str) and text]

    @property
    def switches(self) -> dict[str, bool]:
        """The settings that override `tokenizer.json`. The generic class, which `save` names, has none."""
        if self.settings.get("tokenizer_class") == GENERIC_CLASS:
            return {}
        return {key: self.settings[key] for key in _SWITCHES if isinstance(self.settings.get(key), bool)}

    @property
    def settings_digest(self) -> str:
        """Of further settings that could change a token. They are not in `digest`, which older stores hold."""
        facts = [self.switches, self.extra_special_tokens, self.settings.get("split_special_tokens") is True]
        return short_hash(json.dumps(facts)) if any(facts) else ""

    @functools.cached_property
    def digest(self) -> str:
        facts: list[Any] = [self.special_tokens, self.added_tokens, self.chat_template, self.model_eos_id]
        rest = json.dumps(facts + [self.named_templates] * bool(self.named_templates), sort_keys=True)
        return short_hash(self.definition + rest)

    @property
    def template_files(self) -> dict[str, bytes]:
        named = {f"{_NAMED_TEMPLATES}/{name}.jinja": text.encode() for name, text in self.named_templates.items()}
        return named | ({_TEMPLATE: self.chat_template.encode()} if self.chat_template else {})

    @property
    def template_settings(self) -> dict[str, Any]:
        """For readers that know no template files."""
        if not self.named_templates:
            return {"chat_template": self.chat_template} if self.chat_template else {}
        templates = ({"default": self.chat_template} if self.chat_template else {}) | self.named_templates
        return {"chat_template": [{"name": name, "template": text} for name, text in templates.items()]}

    def contents(self, eos_token: str | None) -> dict[str, bytes]:
        """The fewest files that say it all."""
        # The generic class, in transformers 4 and 5 alike, takes tokenizer.json as it is and rebuilds nothing.
        settings = {key: value for key, value in self.settings.items() if key not in ("auto_map", "chat_template")}
        settings |= {"tokenizer_class": GENERIC_CLASS, "eos_token": eos_token}
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if isinstance(extra := settings.get("extra_special_tokens"), list):  # transformers 4 fails on a list there.
            del settings["extra_special_tokens"]
            older = settings.get("additional_special_tokens") or []
            settings["additional_special_tokens"] = older + [token for token in extra if token not in older]
        settings |= self.template_settings
        return self.template_files | {DEFINITION: self.definition.encode(), SETTINGS: json_bytes(settings)}


def json_bytes(settings: dict[str, Any]) -> bytes:
    """As `transformers` writes them."""
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    """In place of any tokenizer that was saved there."""
    for name in (_NAMED_TEMPLATES, ORIGINALS):
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / _TEMPLATE).unlink(missing_ok=True)
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_originals(spec: str) -> dict[str, bytes]:
    """The files beside `tokenizer.json`. Training needs none of the other forms, so it goes on without the Hub."""
    find, paths = _finder(spec), {}
    if (definition := find(DEFINITION)) and (kept := definition.parent / ORIGINALS).is_dir():
        find = functools.partial(_local, kept)
    for name in _BESIDE:
        with contextlib.suppress(InputError):
            paths[name] = find(name)
    if settings := paths.get(SETTINGS):
        named = settings.parent.glob(f"{_NAMED_TEMPLATES}/*.jinja")
        paths |= {f"{_NAMED_TEMPLATES}/{path.name}": path for path in named}
    return {name: _read_bytes(path) for name, path in paths.items() if path}


def _read_bytes(path: Path) -> bytes:
    with as_bad_input(path, "Make it readable, or move it away."):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path}: larger than {MAX_BYTES:,} bytes, the limit for a tokenizer's file.")
        return path.read_bytes()


def has_tokenizer(folder: Path) -> bool:
    return (folder / DEFINITION).exists()


def _finder(spec: str) -> Callable[[str], Path | None]:
    path = expand_home(spec)
    if path.is_file() and path.name != SETTINGS:
        if path.name in _OLDER_FORMS:
            raise InputError(f"{spec}: only tokenizer.json files are read. {CONVERT}")
        # Under another name, the file may not be the one that its neighbours describe.
        alone = path.name.lower() != DEFINITION
        return lambda name: path if name == DEFINITION else None if alone else _local(path.parent, name)
    if path.exists():
        return functools.partial(_local, path if path.is_dir() else path.parent)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", spec) or path.suffix.lower() in (".json", ".model"):
        raise InputError(f"tokenizer {spec}: no such file or folder. Give bytes, a tokenizer.json or a Hub name.")
    return functools.partial(_from_hub, spec)


def with_template(files: TokenizerFiles, spec: str) -> TokenizerFiles:
    """With the chat template of `data.chat_template` in place of all its own."""
    path = expand_home(spec)
    if spec == PLAIN_TEMPLATE:
        templates = {"default": _BYTE_TEMPLATE}
    elif "{{" in spec or "{%" in spec:
        templates = {"default": spec}
    elif path.is_file():
        templates = _listed(read_json(path)) if path.suffix.lower() == ".json" else {"default": _read_text(path)}
    elif path.is_dir() or (re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", spec) and path.suffix.lower() not in _TEMPLATE_FILES):
        find = functools.partial(_local, path) if path.is_dir() else functools.partial(_from_hub, spec)
        templates = _templates(find, _read_json(find(SETTINGS)))
    else:
        raise InputError(f"chat template {spec}: no such file or folder. {_TEMPLATE_FORMS}")
    if not any("{{" in text or "{%" in text for text in templates.values()):
        raise InputError(f"chat template {spec}: holds no Jinja template. {_TEMPLATE_FORMS}")
    return replace(files, chat_template=templates.pop("default", None), named_templates=templates)


def _local(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _from_hub(repository: str, name: str) -> Path | None:
    """Asks the Hub only for what is not in its cache, so that a run starts at once and its tokenizer never shifts."""
    # Without the settings the end token could be wrong, so being offline is no reason to go on without them.
    fetch = cache.fetch if name in (DEFINITION, SETTINGS) else cache.fetch_optional
    try:
        return fetch(repository, name)
    except cache.HubError as error:
        raise InputError(
            f"tokenizer {repository}: no such file or folder, and the Hugging Face Hub did not give its {name} "
            f"({error}). Give bytes, a tokenizer.json, or a name such as openai-community/gpt2."
        ) from None


def read_tokenizer_files(spec: str) -> TokenizerFiles:
    find = _finder(spec)
    definition = find(DEFINITION)
    if definition is None:
        raise InputError(f"tokenizer {spec}: holds no {DEFINITION}. {CONVERT}")
    settings = _read_json(find(SETTINGS))
    if settings.get("fast_tokenizer_files"):
        raise InputError(
            f"tokenizer {spec}: fast_tokenizer_files in its {SETTINGS} chooses a file by the version of transformers. "
            f"Save that file as {DEFINITION}, and take the key out."
        )
    # As in `transformers`, settings with no list of added tokens are older than these two files, which then win.
    if not (settings.get("eos_token") and "added_tokens_decoder" in settings):
        settings |= _read_json(find("special_tokens_map.json"))
    if "added_tokens_decoder" not in settings and (older := _read_json(find("added_tokens.json"))):
        settings["added_tokens_decoder"] = {str(index): {"content": text} for text, index in older.items()}
    model_eos = None if settings.get("eos_token") else _read_json(find("config.json")).get("eos_token_id")
    if isinstance(model_eos, list):
        model_eos = next(iter(model_eos), None)
    templates = _templates(find, settings)
    return TokenizerFiles(
        _read_text(definition),
        settings,
        templates.pop("default", None),
        model_eos if isinstance(model_eos, int) and model_eos >= 0 else None,
        templates,
        spec,
    )


def _templates(find: Callable[[str], Path | None], settings: dict[str, Any]) -> dict[str, str]:
    """By name. As in `transformers`, a file wins over the settings."""
    default = find(_TEMPLATE)
    known = find(f"{_NAMED_TEMPLATES}/{TOOL_USE}.jinja") or default or find(SETTINGS)
    root = known and (known.parent.parent if known.parent.name == _NAMED_TEMPLATES else known.parent)
    files = {path.stem: path for path in sorted(root.glob(f"{_NAMED_TEMPLATES}/*.jinja"))} if root else {}
    named = {name: _read_text(path) for name, path in files.items()}
    return named | {"default": _read_text(default)} if default else _listed(settings) | named


def _listed(settings: dict[str, Any]) -> dict[str, str]:
    found = settings.get("chat_template")
    if isinstance(found, list):
        found = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    # A name becomes that of a file.
    return {name: text for name, text in named.items() if isinstance(text, str) and re.fullmatch(r"[\w-]+", str(name))}


def _read_text(path: Path) -> str:
    return read_text(path, "a tokenizer's file", MAX_BYTES).replace("\r\n", "\n")


def _read_json(path: Path | None) -> dict[str, Any]:
    return read_json(path) if path else {}


def _byte_spellings() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others as the characters from 256 on."""
    unprintable = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return {chr(256 + unprintable.index(byte) if byte in unprintable else byte): byte for byte in range(256)}


@functools.cache
def byte_tokenizer_files() -> TokenizerFiles:
    """`bytes` as a byte-level BPE with no merges. Written out here, so that no library release changes its digest."""
    vocabulary = _byte_spellings()
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    flags = dict.fromkeys(_FLAGS, False)
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": _BYTE_END, "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    settings = {"eos_token": _BYTE_END, "pad_token": _BYTE_END, "clean_up_tokenization_spaces": False}
    return TokenizerFiles(json.dumps(definition), settings, _BYTE_TEMPLATE)
