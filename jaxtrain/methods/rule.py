"""The contests that a config has on its devices, and the method that usually wins each. No device is touched."""

import dataclasses
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple, NoReturn

from jaxtrain.config import Config
from jaxtrain.errors import InputError
from jaxtrain.methods import attention, experts
from jaxtrain.methods.lineup import Contest, Lineup, Method
from jaxtrain.parallel.expert.sizes import HALVES_FROM_BYTES

_NAMING_KEYS = "train.attention", "train.grouped_matmul", "parallel.exchange"
_PORTABLE = "auto", "blockwise", "loop", "blocks"


class Gpus(NamedTuple):
    """All that the rule knows of the hardware."""

    capability: float
    exchange_stays_inside_nodes: bool = True


def contests_of(config: Config, gpus: Gpus | None) -> list[Contest]:
    """For a resolved config. Other devices than GPUs have only the portable methods, and so no contest."""
    if gpus is None:
        for key in _NAMING_KEYS:
            if (name := attrgetter(key)(config)) not in _PORTABLE:
                refuse(key, name, "needs a GPU")
        return []
    contests = [attention.contest(attention.uses_of(config), gpus.capability, config.train.deterministic)]
    if experts.matrix_widths(config):
        contests.append(experts.grouped_matmul_contest(config, gpus.capability))
        if config.mesh.ep > 1:
            contests.append(experts.exchange_contest(config, gpus.exchange_stays_inside_nodes))
    contests = [narrowed(contest, attrgetter(contest.key)(config)) for contest in contests]
    return [*contests, _overlap_contest(config)] if config.mesh.tp > 1 else contests


def narrowed(contest: Contest, name: str) -> Contest:
    """To the method that the user named, or under `auto` to those that can serve."""
    if name == "auto":
        return dataclasses.replace(contest, methods=[method for method in contest.methods if not method.limit])
    (named,) = (method for method in contest.methods if method.name == name)
    if named.limit:
        refuse(contest.key, name, named.limit)
    return dataclasses.replace(contest, methods=[named._replace(only_if_faster=False)], is_named=True, notices=())


def refuse(key: str, name: str, cause: str) -> NoReturn:
    works = "false" if key == "parallel.tp_overlap" else "auto"
    raise InputError(f"{key}={name} {cause}. {key}={works} would work.")


def lineup_of(contests: list[Contest], methods: Iterable[Method]) -> Lineup:
    """With one method for each contest."""
    built = {contest.field: method.build() for contest, method in zip(contests, methods, strict=True)}
    return Lineup(halves_from_bytes=HALVES_FROM_BYTES, **built) if contests else Lineup()


def usual_lineup(contests: list[Contest]) -> Lineup:
    return lineup_of(contests, (contest.usual[0] for contest in contests))


def _overlap_contest(config: Config) -> Contest:
    off, on = Method("off", lambda: False), Method("on", lambda: True, only_if_faster=True)
    contest = Contest("tp_overlap", "parallel.tp_overlap", [off, on], off)
    # In FP8 the overlap's pieces have scales of their own, and a timing must not decide a run's rounding.
    if contest.key in config.unset and config.train.precision != "fp8":
        return contest
    return narrowed(contest, on.name if config.parallel.tp_overlap else off.name)
