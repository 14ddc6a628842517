"""Puts questions to a run's weights where its layout has them: those of `train.tasks`, and a callback's prompts."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtrain.checkpoints.trained_tokenizer import stop_ids
from jaxtrain.config import Config
from jaxtrain.data import Tokenizer
from jaxtrain.data.loader.order import in_batches
from jaxtrain.data.loader.tasks import ChoiceRows, Task, open_tasks
from jaxtrain.engine.running.live_sampling import LiveSampler
from jaxtrain.errors import InputError
from jaxtrain.families.registry import blueprint_of
from jaxtrain.model.weights import Weights
from jaxtrain.objectives.registry import rows_hold_many_documents
from jaxtrain.sampling.decodable import check_can_decode
from jaxtrain.sampling.sampler import Demand
from jaxtrain.sampling.scheduling import Request
from jaxtrain.step.evaluation import log_probabilities, placed_ahead, rows_per_batch
from jaxtrain.step.program import StepProgram

# A reply may put spaces around its answer, and must still reach the end of its line.
SPARE_TOKENS = 8
Live = tuple[StepProgram, Weights]


def checked_tasks(config: Config, tokenizer: Tokenizer, held_out: Mapping[str, Any]) -> dict[str, Task]:
    tasks = open_tasks(config, tokenizer)
    for name in tasks.keys() & held_out.keys():
        raise InputError(f"train.tasks and the held-out data both have the name {name}. Write {{OTHER_NAME: PATH}}.")
    if not all(task.has_choices for task in tasks.values()):
        check_can_decode(blueprint_of(config.model.without_predictors), config.data.seq_len)
    return tasks


class Examiner:
    """Every process makes the same calls. `origin` is what the run remembers of `model.init_from`."""

    def __init__(self, tasks: Mapping[str, Task], tokenizer: Tokenizer, origin: dict[str, Any] | None) -> None:
        self.tasks, self.tokenizer, self._origin = tasks, tokenizer, origin
        self._sampler = functools.lru_cache(len(tasks) + 4)(LiveSampler)

    def scores(self, live: Live, before_batch: Callable[[], None] = lambda: None) -> dict[str, dict[str, float]]:
        return {
            name: _choose(task, live, before_batch) if task.has_choices else self._answer(task, live, before_batch)
            for name, task in self.tasks.items()
        }

    def continuations(
        self, live: Live, requests: Sequence[Request], temperature: float, chats: bool, on_progress: Callable[[], None]
    ) -> list[str]:
        stops = *stop_ids(self.tokenizer, self._origin), *(self.tokenizer.turn_end_ids if chats else ())
        sampler = self._sampler(live[0], Demand.of(requests), stops)
        replies = sampler.sample(live[1], requests, temperature, on_progress)
        return [self.tokenizer.decode(it.ids[: len(it.ids) - it.finished]) for (it,) in replies]

    def _answer(self, task: Task, live: Live, before_batch: Callable[[], None]) -> dict[str, float]:
        """A reply is the likeliest tokens, up to the end of a line. No spelling has more tokens than bytes."""
        answers = [it.question.texts for it in task.questions]
        requests = [
            Request(it.prompt.tolist(), max(len(text.encode()) for text in texts) + SPARE_TOKENS, (0,))
            for it, texts in zip(task.questions, answers, strict=True)
        ]
        replies = self.continuations(live, requests, 0, task.holds_chats, before_batch)
        hits = [reply.partition("\n")[0].strip() in texts for reply, texts in zip(replies, answers, strict=True)]
        return {"exact_match": float(np.mean(hits))}


def _choose(task: Task, live: Live, before_batch: Callable[[], None]) -> dict[str, float]:
    """By the likeliest choice, and by the likeliest per character."""
    scores, hits = iter(choice_log_probabilities(task, live, before_batch)), []
    for question, _, _ in task.questions:
        own = np.array(list(itertools.islice(scores, len(question.texts))))
        per_character = own / list(map(len, question.texts))
        hits.append([it.argmax() == question.right and np.isfinite(it).all() for it in (own, per_character)])
    return dict(zip(("accuracy", "accuracy_norm"), np.mean(hits, 0).tolist(), strict=True))


def choice_log_probabilities(task: Task, live: Live, before_batch: Callable[[], None] = lambda: None) -> list[float]:
    """Of every choice of every question, in order."""
    program, weights = live
    choices = ChoiceRows(task, program.config.data.seq_len, rows_hold_many_documents(program.config))
    rows, found = iter(choices.rows), list[float]()
    with placed_ahead(program, in_batches(len(choices.rows), choices.read, rows_per_batch(program.config))) as batches:
        for batch in batches:
            before_batch()
            by_token = np.asarray(program.score(weights, batch, log_probabilities, temperature=1), np.float64)
            found += [row[span].sum() for row, held in zip(by_token, rows, strict=False) for _, span in held]
    return found
