"""The ready configs stay the planner's picks as the planner and the step change."""

from pathlib import Path

import pytest
import yaml

from jaxtrain import planner
from jaxtrain.config import load_config
from jaxtrain.kernels import cudnn_sizes
from jaxtrain.planner.candidates import SEARCHED

FILES = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
REASON = "# Not the planner's pick: "


def without_layout(path):
    settings = yaml.safe_load(path.read_text())
    settings.pop("mesh", None)
    for section, keys in SEARCHED.items():
        settings[section] = {key: value for key, value in settings.get(section, {}).items() if key not in keys}
    return load_config(settings)


@pytest.mark.slow
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_ready_config_fits_and_is_the_pick_or_says_why_not(path, monkeypatch):
    monkeypatch.setattr(cudnn_sizes, "WORKSPACE_FOR_EACH_SLOT", True)  # The configs must also fit on older JAX.
    written = planner.predict(load_config(path))
    assert written.fits
    if REASON not in path.read_text():
        best = planner.plan(without_layout(path), written.config.mesh.devices, top=1).best
        # Layouts that the planner cannot tell apart count as one.
        assert written.step_time_s <= 1.005 * best.step_time_s, best.command
