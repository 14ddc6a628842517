"""Tokenizers: `bytes`, or Hugging Face's by file, folder or name. Neither needs `transformers`."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxtrain.data.raw.pieces import LONGEST_UNCUT, piece_spans
from jaxtrain.data.raw.records import RowError
from jaxtrain.data.tokenising import tokenizer_export
from jaxtrain.data.tokenising.library import Backend, Offsets
from jaxtrain.data.tokenising.tokenizer_files import (
    DEFINITION,
    ORIGINALS,
    OTHER_FORMS,
    TEKKEN,
    TOOL_USE,
    TokenizerFiles,
    byte_tokenizer_files,
    read_originals,
    read_tokenizer_files,
    with_template,
    write_files,
)
from jaxtrain.errors import InputError
from jaxtrain.settings.data import BYTES
from jaxtrain.text import short_hash

if TYPE_CHECKING:
    from jaxtrain.data.tokenising.chat import ChatTemplate

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>", "<EOS>", "[SEP]")
# A reply's end token, and the line ends that may follow it.
TAIL_TOKENS = 3
# The library needs up to 260 bytes a character, so a long pair or chat is encoded in pieces, a few at a time.
_PIECES_AT_A_TIME = 2
_REPLY_ENDS = "reply_end_ids"
_PROBE = "The quick Brown fox's 12345 naïve  jumps,\n\n\tover 東京 🙂"


def load_tokenizer(spec: str | Path, chat_template: str | Path | None = None) -> "Tokenizer":
    """`bytes`, a `tokenizer.json`, a folder that holds one, or the name of a model on the Hugging Face Hub.

    `chat_template` is as `data.chat_template`.
    """
    files = byte_tokenizer_files() if spec == BYTES else read_tokenizer_files(str(spec))
    kind = ByteTokenizer if files.definition == byte_tokenizer_files().definition else Tokenizer
    return kind(str(spec), with_template(files, str(chat_template)) if chat_template else files)


class Tokenizer:
    """Parsing a large vocabulary takes most of a second, so it waits until a token is needed."""

    def __init__(self, name: str, files: TokenizerFiles) -> None:
        self.name = name
        self._files = files
        self._templates: dict[str, ChatTemplate] = {}

    def encode(self, text: str) -> list[int]:
        """The ids of a prompt: with one start token, if this tokenizer adds one, and no end token."""
        ids, start = self.encode_texts([text])[0].tolist(), self.start_ids
        return ids if ids[: len(start)] == start else start + ids

    def decode(self, ids: Iterable[int], special_tokens: bool = False) -> str:
        return self._backend.library.decode([int(token) for token in ids], skip_special_tokens=not special_tokens)

    def chat_prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        """The ids after which the assistant's next reply begins."""
        return self.encode_rendered(self.chat_template.prompt(messages))

    def encode_rendered(self, chat: str) -> list[int]:
        """The template alone supplies the special tokens."""
        return self._run(self._backend.encode, [chat])[0].tolist()

    def contents(self) -> dict[str, bytes]:
        """The files that `transformers`, and `load_tokenizer`, read."""
        return self._as_used.contents(self._eos_token)

    def save(self, folder: str | Path) -> None:
        write_files(Path(folder), self.contents())

    def with_originals(self, model: str | None = None) -> dict[str, bytes]:
        """What `save` writes, and what `export` needs later. `model` is the tokenizer of the run's first weights."""
        originals = {f"{ORIGINALS}/{name}": content for name, content in self._originals(model).items()}
        return self.contents() | originals

    def export(self, folder: Path, model: str | None = None) -> None:
        """Writes the files that it was read from, as far as they give its ids."""
        originals = self._originals(model) or self.contents()
        write_files(folder, tokenizer_export.export(self._as_used, originals, self._eos_token))

    def suits_class(self, name: str) -> bool:
        """Whether this tokenizer class of transformers would give the same ids."""
        return tokenizer_export.class_keeps_ids(name, self._as_used)

    @property
    def _as_used(self) -> TokenizerFiles:
        return dataclasses.replace(self._files, definition=self._backend.changed_definition or self._files.definition)

    def _originals(self, model: str | None) -> dict[str, bytes]:
        """A copy that only adds tokens or a template may have lost `tokenizer.model`, which still holds for it."""
        originals = read_originals(self._files.spec) if self._files.spec else {}
        if not model or model == self._files.spec or originals.keys() & set(OTHER_FORMS):
            return originals
        with contextlib.suppress(InputError):
            forms = {name: it for name, it in read_originals(model).items() if name in OTHER_FORMS}
            if forms and self._only_adds_to(load_tokenizer(model)):
                return self._listing_added_tokens() | {name: it for name, it in forms.items() if name != TEKKEN}
        return originals

    def _listing_added_tokens(self) -> dict[str, bytes]:
        """Programs that read the other forms find those in the settings."""
        added = {str(index): token.__getstate__() for index, token in sorted(self._backend.added_tokens.items())}
        files = dataclasses.replace(self._files, settings=self._files.settings | {"added_tokens_decoder": added})
        return {name: content for name, content in files.contents(self._eos_token).items() if name != DEFINITION}

    def _only_adds_to(self, other: "Tokenizer") -> bool:
        ours, theirs = (each._backend.library.get_vocab(with_added_tokens=False) for each in (self, other))
        return ours == theirs and self.encode(_PROBE) == other.encode(_PROBE)

    @cached_property
    def vocab_size(self) -> int:
        return max(self._backend.vocabulary.values(), default=-1) + 1

    @cached_property
    def eos_id(self) -> int | None:
        """The id that ends each text document, if there is one."""
        if named := self._files.special_tokens.get("eos_token"):
            if (token := self._backend.library.token_to_id(named)) is None:
                raise InputError(f"{self.name}: its eos_token {named} is not in its vocabulary. Name one that is.")
            return token
        if self._files.model_eos_id is not None and self._files.model_eos_id < self.vocab_size:
            return self._files.model_eos_id
        usual = (self._backend.library.token_to_id(token) for token in _USUAL_END_TOKENS)
        return next((token for token in usual if token is not None), None)

    @property
    def start_ids(self) -> list[int]:
        """What this tokenizer puts before a text."""
        return self._backend.start_ids

    @property
    def files_digest(self) -> str:
        """Changes with any byte that could change a token. It needs no parsing."""
        return self._files.digest

    @property
    def settings_digest(self) -> str:
        return self._files.settings_digest

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers whose ids mean the same, however their files were saved."""
        return self._fingerprint_with(self.start_ids)

    @property
    def fingerprints(self) -> list[str]:
        """`fingerprint`, then the one that releases which ignored `add_bos_token` stored, if it differs."""
        plain = self._backend.file_start_ids
        return [self.fingerprint] + ([] if plain == self.start_ids else [self._fingerprint_with(plain)])

    def _fingerprint_with(self, start_ids: list[int]) -> str:
        facts = [sorted(self._backend.vocabulary.items()), start_ids, self.eos_id]
        with contextlib.suppress(InputError):  # A word list with no unknown token cannot encode every text.
            facts.append(start_ids + self.encode_texts([_PROBE])[0].tolist())
        return short_hash(json.dumps(facts))

    @property
    def chat_digests(self) -> tuple[str, str]:
        """Of the templates that rows can choose, and of the default one alone."""
        default, tool_use = self._files.chat_template or "", self._files.named_templates.get(TOOL_USE, "")
        return short_hash(default + tool_use), short_hash(default)

    @property
    def chat_template(self) -> "ChatTemplate":
        return self.template_for(has_tools=False)

    def template_for(self, has_tools: bool) -> "ChatTemplate":
        """As in `transformers`, a chat with tools takes the template named `tool_use` if there is one."""
        from jaxtrain.data.tokenising.chat import ChatTemplate

        source = (has_tools and self._files.named_templates.get(TOOL_USE)) or self._files.chat_template
        if not source:
            raise InputError(
                f"the tokenizer {self.name} has no chat template. data.chat_template=plain would work "
                "(--chat-template for prepare), or in its place a Jinja file or an instruction-tuned model's name."
            )
        if source not in self._templates:
            variables = self._files.special_tokens | ({"eos_token": self._eos_token} if self._eos_token else {})
            added = self._backend.added_tokens.values()
            special = {token.content for token in added if token.special} | set(variables.values())
            self._templates[source] = ChatTemplate(source, variables, special, (token.content for token in added))
        return self._templates[source]

    @cached_property
    def added_ids(self) -> set[int]:
        """The tokens that are never split, special or not."""
        return set(self._backend.added_tokens)

    @property
    def template_ids(self) -> set[int]:
        """The added tokens that the chat templates spell out."""
        text = "".join([self._files.chat_template or "", *self._files.named_templates.values()])
        return {index for index, token in self._backend.added_tokens.items() if token.content in text}

    @property
    def bos_token(self) -> str:
        return self._files.special_tokens.get("bos_token", "")

    def is_space(self, token: int) -> bool:
        """An id that the tokenizer does not know is none."""
        return token < self.vocab_size and not self.decode([token], special_tokens=True).strip()

    def closing_id(self, reply: Sequence[int]) -> int | None:
        """The added token with which these ids end, any line ends after it aside."""
        for token in reversed(reply[-TAIL_TOKENS:]):
            if not self.is_space(token):
                return token if token == self.eos_id or token in self._backend.added_tokens else None
        return None

    @cached_property
    def turn_end_ids(self) -> list[int]:
        """The token with which the chat template ends a final reply, if there is one."""
        with contextlib.suppress(InputError):
            return self._ending(self.chat_template.turn_openers[0] or self.chat_template.closing)
        return []

    @property
    def earlier_turn_end_ids(self) -> list[int]:
        """The same, for a reply that a question follows."""
        with contextlib.suppress(InputError):
            return self._ending(self.chat_template.earlier_closing)
        return []

    def _ending(self, text: str | None) -> list[int]:
        token = self.closing_id(self._run(self._backend.encode, [text or ""])[0].tolist())
        return [] if token is None else [token]

    @property
    def reply_end_ids(self) -> list[int]:
        """The tokens beside the end token that have ended trained replies. They are saved with the tokenizer."""
        saved = self._files.settings.get(_REPLY_ENDS)
        return [token for token in saved if isinstance(token, int)] if isinstance(saved, list) else []

    def stop_on(self, ids: Iterable[int]) -> None:
        """Sets `reply_end_ids`."""
        settings = {key: value for key, value in self._files.settings.items() if key != _REPLY_ENDS}
        ends = sorted({token for token in ids if token != self.eos_id})
        self._files = dataclasses.replace(self._files, settings=settings | ({_REPLY_ENDS: ends} if ends else {}))

    def ids_unlike(self, other: "Tokenizer") -> int:
        """How many ids stand for other tokens here than in `other`. Tokens that only one has added do not count.

        Nor does a reserved token that has been given a new name, as chat variants do.
        """
        renamable = self._backend.added_tokens.keys() & other._backend.added_tokens.keys()
        theirs = {index: token for token, index in other._backend.vocabulary.items()}
        return sum(
            theirs.get(index, token) != token and (index not in renamable or token in other._backend.vocabulary)
            for token, index in self._backend.vocabulary.items()
        )

    def encode_texts(self, texts: Sequence[str], continued: Sequence[bool] = ()) -> list[np.ndarray]:
        """Ids with no special token added. A `continued` text is a later piece of a document."""
        return [found[0] for found in self._encode(texts, None, continued or [False] * len(texts))]

    def encode_marked(self, texts: Sequence[str], spans: Sequence[Offsets]) -> list[tuple[np.ndarray, ...]]:
        """Ids with no special token added, and whether each touches one of its text's spans of characters."""
        return self._encode(texts, spans, [False] * len(texts))

    def _encode(
        self, texts: Sequence[str], spans: Sequence[Offsets] | None, continued: Sequence[bool]
    ) -> list[tuple[np.ndarray, ...]]:
        """For each text its ids, and its mask if there are spans."""
        long = {index for index, text in enumerate(texts) if len(text) > LONGEST_UNCUT}
        if not (long or any(continued)):
            return self._encode_whole(texts, spans)
        # Some tokenizers put a space before a text. Behind a newline, which is then dropped, a later piece gets none.
        led = ["" if index in long else "\n" * continued[index] + text for index, text in enumerate(texts)]
        shifted = spans and [_shifted(each, -int(lead)) for each, lead in zip(spans, continued, strict=True)]
        found = self._encode_whole(led, shifted)
        lead = self._encode_whole(["\n"], None)[0][0] if any(continued) else np.empty(0)
        for index in itertools.compress(itertools.count(), continued):
            if np.array_equal(found[index][0][: len(lead)], lead):
                found[index] = tuple(array[len(lead) :] for array in found[index])
            else:
                found[index] = self._encode_whole([texts[index]], spans and [spans[index]])[0]
        for index in long:
            found[index] = self._encode_in_pieces(
                texts[index], None if spans is None else spans[index], continued[index]
            )
        return found

    def _encode_in_pieces(self, text: str, spans: Offsets | None, is_continued: bool) -> tuple[np.ndarray, ...]:
        pieces, found = list(piece_spans(text, LONGEST_UNCUT)), []
        for first in range(0, len(pieces), _PIECES_AT_A_TIME):
            some = pieces[first : first + _PIECES_AT_A_TIME]
            shifted = None if spans is None else [_shifted(spans, start) for start, _ in some]
            continued = [is_continued or start > 0 for start, _ in some]
            found += self._encode([text[start:stop] for start, stop in some], shifted, continued)
        return tuple(map(np.concatenate, zip(*found, strict=True)))

    def _encode_whole(self, texts: Sequence[str], spans: Sequence[Offsets] | None) -> list[tuple[np.ndarray, ...]]:
        if spans is None:
            return [(ids,) for ids in self._run(self._backend.encode, texts)]
        return self._run(self._backend.encode_marked, texts, spans)

    def _run(self, encode: Any, *arguments: Any) -> Any:
        try:
            return encode(*arguments)
        except Exception as error:  # The library raises nothing narrower.
            raise RowError(f"the tokenizer {self.name} cannot encode this text: {error}") from None

    @property
    def _eos_token(self) -> str | None:
        return None if self.eos_id is None else self._backend.library.id_to_token(self.eos_id)

    @cached_property
    def _backend(self) -> Backend:
        try:
            return Backend(self._files)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{self.name}: not a tokenizer ({error}). Give a Hugging Face tokenizer.json.") from None


def _shifted(spans: Offsets, origin: int) -> Offsets:
    return [(start - origin, stop - origin) for start, stop in spans] if origin else spans


class ByteTokenizer(Tokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    def encode_texts(self, texts: Sequence[str], continued: Sequence[bool] = ()) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]
