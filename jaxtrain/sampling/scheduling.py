"""The host's side of sampling: which reply takes which slot, and when. No result depends on that."""

import collections
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.sampling.caches import Prefill
from jaxtrain.sampling.programs import Admission


class Request(NamedTuple):
    prompt: Sequence[int]
    max_tokens: int
    seed: tuple[int, ...]
    """Decides its replies, each with its own number. Such as a run's seed, the step and the row."""
    replies: int = 1


Ticket = tuple[int, int]
"""The number of a request, and of one of its replies."""


class Schedule:
    """Each rank has so many `slots`, and prefills `row` tokens at once. Prompts end on a multiple of `stretch`."""

    def __init__(self, requests: Sequence[Request], ranks: int, slots: int, row: int, stretch: int) -> None:
        self._requests, self._ranks, self._slots, self._row, self._stretch = requests, ranks, slots, row, stretch
        # Like lengths then run together, and attention reads all slots as far as the longest.
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt))
        self._waiting = collections.deque(tickets for index in order for tickets in self._groups(index))
        self.holders: dict[int, Ticket] = {}
        """By slot, counted over all ranks."""

    @property
    def is_done(self) -> bool:
        return not (self._waiting or self.holders)

    @property
    def fewest_live(self) -> int:
        """With so few left, it pays to prefill again. A prefill costs the same however empty its row is."""
        if not self._waiting:
            return 0
        tickets = self._waiting[0]
        fill_a_row = len(tickets) * (self._row // self._room_for(tickets))
        return max(len(self.holders) - self._ranks * max(min(fill_a_row, self._slots // 4), 1), 0)

    def admissions(self) -> Iterator[Admission]:
        """Until no free slot can be given away."""
        while (admission := self._next_admission()).prefill.used.any():
            yield admission

    def _groups(self, index: int) -> list[list[Ticket]]:
        """Replies that share a prefill lie on one rank."""
        tickets = [(index, reply) for reply in range(self._requests[index].replies)]
        return [tickets[first : first + self._slots] for first in range(0, len(tickets), self._slots)]

    def _room_for(self, tickets: list[Ticket]) -> int:
        length = len(self._requests[tickets[0][0]].prompt)
        return length + -length % self._stretch

    def _next_admission(self) -> Admission:
        ranks, slots = self._ranks, self._slots
        tokens, entries = np.zeros((2, ranks, self._row), np.int32), np.zeros((3, ranks, slots), np.int32)
        prefill = Prefill._make([*tokens, np.zeros((ranks, self._row), bool), np.zeros(ranks, np.int32), *entries])
        admission = Admission(prefill, np.zeros((ranks, slots), np.int32), np.zeros((ranks, slots, 2), np.uint32))
        free = [[slot for slot in range(slots) if rank * slots + slot not in self.holders] for rank in range(ranks)]
        used, passed_over = [0] * ranks, list[list[Ticket]]()
        while self._waiting and len(passed_over) < slots * ranks and any(free):
            tickets = self._waiting.popleft()
            room = self._room_for(tickets)
            able = (it for it in range(ranks) if len(free[it]) >= len(tickets) and used[it] + room <= self._row)
            if (rank := min(able, key=used.__getitem__, default=None)) is None:
                passed_over.append(tickets)
                continue
            used[rank] += room
            self._enter(admission, rank, used[rank], {free[rank].pop(0): ticket for ticket in tickets})
        self._waiting.extendleft(reversed(passed_over))
        return admission

    def _enter(self, admission: Admission, rank: int, end: int, tickets: dict[int, Ticket]) -> None:
        prefill: Any = admission.prefill
        request = self._requests[next(iter(tickets.values()))[0]]
        length = len(request.prompt)
        span = rank, slice(end - length, end)
        prefill.ids[span], prefill.positions[span], prefill.is_token[span] = request.prompt, range(length), True
        for slot, ticket in tickets.items():
            entry = rank, int(prefill.used[rank])
            prefill.slots[entry], prefill.starts[entry], prefill.lengths[entry] = slot, end - length, length
            admission.limits[entry], admission.keys[entry] = length + request.max_tokens, _key(*request.seed, ticket[1])
            prefill.used[rank] += 1
            self.holders[rank * self._slots + slot] = ticket


def _key(*numbers: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(" ".join(map(str, numbers)).encode()).digest(8), "<u4")
