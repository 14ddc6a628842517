"""`train.tasks`, tokenised as lm-eval does it."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxtrain.config import Config
from jaxtrain.data.loader.sources import list_task, task_options
from jaxtrain.data.raw.questions import Question, read_question
from jaxtrain.data.raw.records import NO_LOSS, Broken, RowError
from jaxtrain.data.tokenising.chat_text import prompt_text
from jaxtrain.data.tokenising.prompts import prompt_records
from jaxtrain.data.tokenising.tokenizer import Tokenizer
from jaxtrain.errors import InputError, naming
from jaxtrain.settings.data import Source

MOST_QUESTIONS = 100_000


class Continuation(NamedTuple):
    ids: np.ndarray
    """Of the prompt and the text after it."""
    start: int
    """Where that text begins."""


class EncodedQuestion(NamedTuple):
    question: Question
    continuations: list[Continuation]
    """One for each of its texts."""
    prompt: np.ndarray


@dataclasses.dataclass(frozen=True)
class Task:
    questions: list[EncodedQuestion]

    @property
    def has_choices(self) -> bool:
        return self.questions[0].question.right is not None

    @property
    def holds_chats(self) -> bool:
        return not all(isinstance(it.question.prompt, str) for it in self.questions)


def open_tasks(config: Config, tokenizer: Tokenizer) -> dict[str, Task]:
    with naming("train.tasks"):
        return {source.name: _open(source, config, tokenizer) for source in config.train.tasks}


def _open(source: Source, config: Config, tokenizer: Tokenizer) -> Task:
    options, files = task_options(config), list_task(source, config).files
    questions: list[EncodedQuestion] = []
    longest = 0, ""
    for record in itertools.chain.from_iterable(prompt_records(file, options) for file in files):
        with naming(str(record.place)):
            if isinstance(record, Broken):
                raise RowError(record.cause)
            questions.append(encoded := _encoded(read_question(record), tokenizer, config.model.vocab))
            if (encoded.question.right is None) != (questions[0].question.right is None):
                raise RowError("only some rows have choices. Put each kind of question in a task of its own.")
            if len(questions) > MOST_QUESTIONS:
                raise RowError(f"over {MOST_QUESTIONS:,} questions, which is the limit. Take a sample.")
        longest = max(longest, (max(len(it.ids) for it in encoded.continuations) - 1, str(record.place)))
    if not questions:
        raise InputError(
            f'{source.path} holds no question. It needs rows such as {{"prompt": "...", "answer": "..."}}.'
        )
    if longest[0] > config.data.seq_len:
        multiple = 2 * config.mesh.cp * config.mesh.tp
        raise InputError(
            f"{longest[1]}: this question and its answer take {longest[0]:,} tokens, more than a row holds. "
            f"data.seq_len={longest[0] + -longest[0] % multiple} would work."
        )
    return Task(questions)


def _encoded(question: Question, tokenizer: Tokenizer, vocab: int) -> EncodedQuestion:
    encode: Callable[[str], list[int]]
    if isinstance(prompt := question.prompt, str):
        encode = tokenizer.encode
        texts = [it if prompt[-1:].isspace() or it[0].isspace() else f" {it}" for it in question.texts]
    else:
        encode, prompt, texts = tokenizer.encode_rendered, prompt_text(prompt, tokenizer), question.texts
    # A space at the prompt's end belongs to the next word's token.
    context = encode(prompt.rstrip())
    wholes = [np.array(context + encode(prompt + text)[len(context) :], np.int32) for text in texts]
    if not context or min(map(len, wholes)) == len(context):
        raise RowError("the prompt, or an answer after it, has no token of its own. Give each a word or more.")
    if (largest := max(it.max() for it in wholes)) >= vocab:
        raise RowError(f"it has the token {largest}, outside model.vocab={vocab}. Name the model's data.tokenizer.")
    continuations = [Continuation(ids, len(context)) for ids in wholes]
    return EncodedQuestion(question, continuations, np.array(encode(prompt), np.int32))


class ChoiceRows:
    """Every choice after its prompt, in rows of which only the choices are labelled."""

    def __init__(self, task: Task, length: int, packs: bool) -> None:
        self._length = length
        self.rows: list[list[tuple[Continuation, slice]]] = []
        """For each row, its choices and where they lie."""
        used = length
        for text in (it for each in task.questions for it in each.continuations):
            size = len(text.ids) - 1
            if not packs or used + size > length:
                self.rows.append([])
                used = 0
            self.rows[-1].append((text, slice(used, used := used + size)))

    def read(self, start: int, stop: int) -> dict[str, np.ndarray]:
        inputs, targets, positions, segments = np.zeros((4, stop - start, self._length), np.int32)
        targets[:] = NO_LOSS
        for row, held in enumerate(self.rows[start:stop]):
            for segment, ((ids, first), span) in enumerate(held, 1):
                inputs[row, span], positions[row, span], segments[row, span] = ids[:-1], range(len(ids) - 1), segment
                targets[row, span][first - 1 :] = ids[first:]
        return {"inputs": inputs, "targets": targets, "positions": positions, "segments": segments}
