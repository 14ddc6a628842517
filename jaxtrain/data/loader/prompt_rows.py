"""A source of prompts, and its rows: each holds one prompt, with no label, and leaves room for a reply."""

import zlib

import numpy as np

from jaxtrain.config import Config
from jaxtrain.data.loader.rows import TokenRow, check_ids
from jaxtrain.data.raw.files import Listing
from jaxtrain.data.raw.records import NO_LOSS, ReadOptions
from jaxtrain.data.store.shards import Corpus, Shard
from jaxtrain.data.tokenising.prompts import read_prompts
from jaxtrain.data.tokenising.tokenizer import Tokenizer
from jaxtrain.errors import InputError, naming
from jaxtrain.objectives.registry import objective_of
from jaxtrain.text import counted, short_hash


def open_prompts(listing: Listing, config: Config, tokenizer: Tokenizer, options: ReadOptions) -> Corpus:
    (prompts, skipped), objective, fields_sum = read_prompts(listing.files, tokenizer, options), objective_of(config), 0
    for prompt in prompts:
        check_ids(prompt.ids, config.model.vocab, str(prompt.place))
        with naming(str(prompt.place)):
            objective.check_fields(prompt.row)
        fields_sum = zlib.crc32(ascii(prompt.row).encode(), fields_sum)
    tokens, longest = np.concatenate([it.ids for it in prompts]), max(prompts, key=lambda it: len(it.ids))
    ends, labels = np.cumsum([len(it.ids) for it in prompts]), np.broadcast_to(np.int32(NO_LOSS), tokens.shape)
    name, known = str(listing.files[0].path), (len(longest.ids), str(longest.place))
    shard = Shard(name, tokens, ends, 0, len(tokens), labels, longest=known, prompts=prompts)
    notes = [f"{counted(len(skipped), 'bad row')} left out; the first is {it.place}: {it.cause}" for it in skipped[:1]]
    return Corpus(
        [shard], short_hash(f"{zlib.crc32(tokens.data)} {zlib.crc32(ends.data)} {fields_sum}"), listing.notes + notes
    )


def length_for(corpus: Corpus, config: Config) -> int:
    """The `data.seq_len` that holds the longest prompt and a reply, whose last token is no input."""
    return corpus.shards[0].longest_document()[0] + objective_of(config).reply_tokens - 1


class PromptRows:
    def __init__(self, corpus: Corpus, config: Config, first_number: int = 0) -> None:
        shard, seq_len, reply = corpus.shards[0], config.data.seq_len, objective_of(config).reply_tokens
        prompts = [shard.prompts[index] for index in shard.documents]
        self._prompts = [it for it in prompts if len(it.ids) + reply - 1 <= seq_len]
        self._first_number, dropped = first_number, len(prompts) - len(self._prompts)
        if dropped and (config.data.long_documents != "drop" or not self._prompts):
            length, origin = shard.longest_document()
            raise InputError(
                f"{origin}: a prompt of {length:,} tokens and a reply of up to {reply:,} do not fit in a row of "
                f"data.seq_len={seq_len}. data.seq_len={-(-length_for(corpus, config) // 64) * 64} would work"
                + (", or data.long_documents=drop." if self._prompts else ".")
            )
        self.holds_chats = any(it.is_chat for it in prompts)
        self.left_out = f"{dropped:,} dropped" if dropped else None
        self.notes = [f"{counted(dropped, 'prompt')} too long for data.seq_len={seq_len}, dropped"] * bool(dropped)

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, index: int) -> TokenRow:
        prompt, nothing = self._prompts[index], np.empty(0, np.int64)
        number = self._first_number + index
        return TokenRow(prompt.ids, nothing, nothing, len(prompt.ids), str(prompt.place), number, fields=prompt.row)
