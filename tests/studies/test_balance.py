"""The balance loss over a whole step, which no micro-batch or rank sees by itself."""

import pytest

from tests.layouts import assert_matches, small_config

BATCH = "model.experts=4 model.balance_loss=0.5 model.balance_over=batch model.layers=3 train.micro_batch=1"


@pytest.mark.slow
@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("dp=2,tp=2,cp=2,pp=2,ep=2", "parallel.zero=3 parallel.schedule=zero_bubble"),
        ("dp=1", "model.router=sigmoid train.recompute=full"),
        ("pp=2,dp=2", "parallel.schedule=interleaved model.layers=5"),
        ("tp=2,ep=2", "parallel.tp_overlap=true train.micro_batch=2 train.unroll=true"),
    ],
)
def test_its_gradient_is_that_of_one_device(mesh, settings):
    assert_matches(small_config(mesh, f"{BATCH} {settings}"))
