import types

import pytest

from jaxtrain import planner
from jaxtrain.config import load_config, resolve
from jaxtrain.engine.running.pace import Pace
from jaxtrain.methods.lineup import Lineup

CONFIG = resolve(load_config("model.preset=llama3-1b", "parallel.zero=3", "train.micro_batch=4", mesh="dp=8"))


def said_by(slowness, wait_share=0.0, platform="gpu", kind="NVIDIA H100 80GB HBM3"):
    device, said = types.SimpleNamespace(platform=platform, device_kind=kind), []
    mesh = types.SimpleNamespace(devices=types.SimpleNamespace(flat=[device]))
    pace = Pace(types.SimpleNamespace(config=CONFIG, mesh=mesh, lineup=Lineup()), said.append)
    seconds = slowness * planner.predict(CONFIG).step_time_s
    for step in range(30):
        pace.add_step(seconds * (50 if step < 2 else 1), wait_share * seconds, CONFIG.train.global_batch)
        if pace.is_due(is_last=False):
            pace.speak()
    return said


def test_a_gpu_run_says_once_how_it_compares_with_the_plan():
    (line,) = said_by(slowness=1.25)
    assert line.startswith("Speed: ") and "80% of the" in line
    assert said_by(1.25, platform="cpu") == []
    assert "jaxtrain doctor" in said_by(1, kind="Another GPU")[0]


@pytest.mark.parametrize("wait_share", [0, 0.5])
def test_far_below_the_plan_it_says_where_to_look(wait_share):
    text = "\n".join(said_by(2, wait_share))
    assert text.startswith("warning: ") and "portable kernel" in text and "doctor --full" in text
    assert ("for its data" in text) == bool(wait_share)
