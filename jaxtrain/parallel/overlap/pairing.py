"""Chooses the order of a pass's collectives, and the kernels that run during each.

A GPU runs one collective at a time, beside one stream of kernels. Given an order of the collectives, the kernels are
dealt out earliest deadline first. The order is found by threshold accepting, a simple form of simulated annealing.
Every process of a job must find the same one, so durations are integers and the search is seeded.
"""

import functools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

TRIALS_A_COLLECTIVE, MOST_TRIALS = 150, 4000
# At first, a trial may be this much worse than the plan at hand, as a share of the mean collective. It falls to 0.
FIRST_THRESHOLD = 0.3
# A kernel joins a collective if at least this share of it would overlap. A small share suits a pass with compute to
# spare, and a large one a pass with none, so it is searched too.
LEAST_OVERLAPS = 0.05, 0.2, 0.35, 0.5, 0.65
# The search ends once no order could save more than this share of the pass.
CLOSE_ENOUGH = 0.01
TaskSet = int
"""Has one bit for each task's number."""


class Task(NamedTuple):
    is_collective: bool
    nanoseconds: int
    needs: TaskSet
    """All the tasks that it depends on, directly or not. Their numbers are lower than its own."""


class Pairing(NamedTuple):
    collective: int
    kernels: tuple[int, ...]


class Plan(NamedTuple):
    exposed_nanoseconds: int
    pairings: tuple[Pairing, ...]
    """A kernel that is in none of them runs with no collective beside it."""


@functools.lru_cache(maxsize=64)
def pair_up(tasks: tuple[Task, ...]) -> Plan:
    order, least_overlap, rng = _soonest_first(tasks), LEAST_OVERLAPS[2], random.Random(0)
    plan = best = _dealt(tasks, order, least_overlap)
    trials, whole = min(TRIALS_A_COLLECTIVE * len(order), MOST_TRIALS), sum(task.nanoseconds for task in tasks)
    on_links = sum(tasks[number].nanoseconds for number in order)
    for left in range(trials, 0, -1):
        if best.exposed_nanoseconds <= max(on_links - (whole - on_links), 0) + CLOSE_ENOUGH * whole:
            break
        trial = _with_one_moved(tasks, order, rng), rng.choice(LEAST_OVERLAPS) if left % 10 == 0 else least_overlap
        found, threshold = _dealt(tasks, *trial), FIRST_THRESHOLD * on_links / len(order) * left / trials
        if found.exposed_nanoseconds <= plan.exposed_nanoseconds + threshold * rng.random():
            plan, best, (order, least_overlap) = found, min(best, found), trial
    return best


def _members(tasks: TaskSet) -> Iterator[int]:
    while tasks:
        yield (lowest := tasks & -tasks).bit_length() - 1
        tasks ^= lowest


def _soonest_first(tasks: Sequence[Task]) -> list[int]:
    def work_before(number: int) -> int:
        return sum(tasks[needed].nanoseconds for needed in _members(tasks[number].needs))

    return sorted((number for number, task in enumerate(tasks) if task.is_collective), key=work_before)


def _with_one_moved(tasks: Sequence[Task], order: list[int], rng: random.Random) -> list[int]:
    """Moves one collective to any place, and with it those that it would otherwise overtake against their needs."""
    start, place = rng.randrange(len(order)), rng.randrange(len(order))
    moved, passed = order[start], order[place:start] or order[start + 1 : place + 1]
    if place < start:
        along = [number for number in passed if tasks[moved].needs >> number & 1]
        return [*order[:place], *along, moved, *(it for it in passed if it not in along), *order[start + 1 :]]
    along = [number for number in passed if tasks[number].needs >> moved & 1]
    return [*order[:start], *(it for it in passed if it not in along), moved, *along, *order[place + 1 :]]


def _dealt(tasks: Sequence[Task], order: list[int], least_overlap: float) -> Plan:
    waiting: list[int] = []
    listed = sum(1 << number for number in order)
    for needs in (*(tasks[number].needs for number in order), (1 << len(tasks)) - 1):
        waiting += _members(needs & ~listed)
        listed |= needs
    done, exposed, pairings = 0, 0, []
    for collective in order:
        done |= tasks[collective].needs
        uncovered, kernels = tasks[collective].nanoseconds, []
        waiting = [number for number in waiting if not done >> number & 1]
        for number in waiting:
            _, duration, needs = tasks[number]
            if uncovered > least_overlap * duration and not needs & ~done:
                uncovered -= duration
                kernels.append(number)
                done |= 1 << number
        done |= 1 << collective
        exposed += max(uncovered, 0)
        pairings.append(Pairing(collective, tuple(kernels)))
    return Plan(exposed, tuple(pairings))
