"""Each strategy's `costs.py` against the collectives of a traced step that uses that strategy alone."""

import collections

import pytest

from jaxtrain.analysis.counting import count
from jaxtrain.config import load_config, resolve
from jaxtrain.planner import load_cluster
from jaxtrain.planner.costs.steps import Steps
from jaxtrain.planner.costs.traffic import step_traffic
from jaxtrain.step.program import StepProgram

SMALL = "model.layers=4 model.hidden=64 model.heads=4 model.kv_heads=2 model.mlp=96 model.vocab=257 data.seq_len=64"
BATCH = "train.global_batch=8 train.micro_batch=1 train.precision=bf16"
# The costs do not tell the all-gathers over `tp` from their transposes, which send the same bytes.
KINDS = {"reduce_scatter": "all_gather", "send": "ppermute"}


def assert_is_as_stated(mesh, settings):
    config = resolve(load_config(*f"{SMALL} {BATCH} {settings}".split(), mesh=mesh))
    counted = count(StepProgram(config).trace_step().jaxpr)
    stated, traced = collections.Counter(), collections.Counter()
    for transfer, sent in step_traffic(Steps.of([config], load_cluster("h100"))):
        stated[KINDS.get(transfer.kind, transfer.kind)] += sent.item()
    for entry in counted.collectives:
        traced[KINDS.get(entry.kind, entry.kind)] += entry.bytes
    assert traced
    # The costs leave out a few numbers: the loss, the count of tokens, and a router's statistics.
    for kind in stated.keys() | traced.keys():
        assert stated[kind] == pytest.approx(traced[kind], rel=0.005, abs=512), (stated, traced)
    return config, counted


@pytest.mark.slow
@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ("dp=4", "parallel.zero=3 parallel.zero_group=2 model.tied=true"),
        ("dp=2", "parallel.zero=1"),
        ("tp=4", "data.seq_len=1200"),
        ("tp=2", "parallel.tp_overlap=true train.recompute=full"),
        ("cp=4", "parallel.context=ring"),
        ("cp=2", "parallel.context=all_gather train.recompute=full"),
        ("cp=4", "parallel.context=ulysses"),
        ("cp=4", "model.sliding_window=12 model.global_layers=[1]"),
        ("pp=4", "parallel.schedule=dualpipe_v model.layers=8"),
        ("pp=2", "parallel.schedule=1f1b"),
        ("pp=2,tp=2,dp=2", "parallel.tables=ends parallel.zero=3"),
        ("pp=2", "parallel.tables=first"),
        ("ep=4", "model.experts=8 parallel.tp_overlap=true train.recompute=experts"),
        ("ep=4", "model.experts=8"),
        ("ep=2,tp=2", "model.experts=4 train.recompute=full"),
    ],
)
def test_a_strategy_sends_what_it_states(mesh, settings):
    assert_is_as_stated(mesh, settings)
