"""Naming a slow rank. tests/launch/test_processes.py does it with real processes."""

from types import SimpleNamespace

import pytest

from jaxtrain.engine.running import stragglers
from jaxtrain.engine.running.stragglers import RankPace, Stragglers, slow_ranks
from jaxtrain.job.team import Team

USUAL = RankPace(step_s=1, host_s=0.01, tflops=600)


@pytest.mark.parametrize(
    ("paces", "slow"),
    [
        ([USUAL, USUAL._replace(tflops=560)], []),
        ([USUAL, USUAL._replace(tflops=400)], [1]),
        ([USUAL._replace(host_s=0.95), USUAL, USUAL], [0]),
        # The devices hide this host's work; and a slow disk that all share is no rank's fault.
        ([USUAL._replace(host_s=0.6), USUAL], []),
        ([USUAL._replace(host_s=0.95), USUAL._replace(host_s=0.9)], []),
    ],
)
def test_who_is_slow(paces, slow):
    assert list(slow_ranks(paces)) == slow


def test_only_a_lasting_slowness_is_named_and_only_once(monkeypatch):
    speeds, said, checked = iter([300, 300, 600, 600, 300, 300, 300, 300, 300]), [], []
    monkeypatch.setattr(stragglers, "matmul_tflops", lambda *args: next(speeds))
    team = Team(1, 2, lambda own: [list(USUAL), list(own)])
    watch = Stragglers(team, [SimpleNamespace(platform="gpu")], lambda text: said.append((checked[-1], text)))
    for step in range(1, 200):
        watch.add_step(1, 0.01)
        if watch.is_due:
            checked.append(step)
            watch.check()
    assert checked == [10, 20, 30, 50, 90, 100, 110, 130, 170]
    assert [step for step, _ in said] == [110] and "rank 1 is persistently slow" in said[0][1]
