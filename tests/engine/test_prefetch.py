import threading
from types import SimpleNamespace

import pytest

from jaxtrain.engine.running.prefetch import DEPTH, Prefetcher
from jaxtrain.errors import InputError

PROGRAM = SimpleNamespace(place_batch=lambda read, rows: read(0, rows))


class Data:
    """Step s has s rows, and a position is the number of rows given."""

    def __init__(self, bad_step=None):
        self.bad_step, self.planned = bad_step, []

    def plan(self, step, position):
        self.planned.append(step)
        if step == self.bad_step:
            raise InputError("a bad row")
        return SimpleNamespace(rows=step, read=lambda *_: position, next_position=position + step)


def test_batches_come_in_order_and_an_error_waits_for_its_step():
    with Prefetcher(PROGRAM, Data(bad_step=5), range(2, 9), 10) as batches:
        assert [batches.take()[0] for _ in range(3)] == [(10, 2, 12), (12, 3, 15), (15, 4, 19)]
        with pytest.raises(InputError, match=r"^a bad row$"):
            batches.take()


@pytest.mark.parametrize("steps", [1, 2, 3, 100])
def test_leaving_early_stops_the_reading(steps):
    data, threads = Data(), set(threading.enumerate())
    with Prefetcher(PROGRAM, data, range(1, steps + 1), 0) as batches:
        batches.take()
    assert set(threading.enumerate()) <= threads
    assert len(data.planned) <= min(steps, 1 + DEPTH)
