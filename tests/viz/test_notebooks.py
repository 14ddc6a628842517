import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from jaxtrain import planner
from jaxtrain.analysis.gpu_devices import has_cuda_plugin
from jaxtrain.config import load_config
from tests.viz.samples import write_ladder

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(path.name for path in FOLDER.glob("*.ipynb"))


def run(name, folder):
    """The pictures that the cells show, the HTML that the widgets hold, and the printed text."""
    notebook = nbformat.read(FOLDER / name, as_version=4)
    NotebookClient(notebook, timeout=500, startup_timeout=300, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    widgets = [widget for saved in notebook.metadata.get("widgets", {}).values() for widget in saved["state"].values()]
    views = [widget["state"]["value"] for widget in widgets if widget["model_name"] == "HTMLModel"]
    pictures = [output.data["image/svg+xml"] for output in outputs if "image/svg+xml" in output.get("data", {})]
    return pictures, views, "".join(output.get("text", "") for output in outputs)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_is_stored_without_outputs(name):
    cells = nbformat.read(FOLDER / name, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


def test_the_costs_of_zero_are_as_notebook_2_tells_them():
    config = load_config("model.preset=llama3-8b", mesh="dp=16")
    one, two, three = (planner.predict(config.replace(parallel={"zero": zero})) for zero in (1, 2, 3))
    assert one.step_time_s < min(two.step_time_s, three.step_time_s) and one.time["dp"] < two.time["dp"]
    assert one.time["compute"] - three.time["compute"] > (three.time["dp"] - one.time["dp"]) / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_top_to_bottom_with_no_data(name, monkeypatch, tmp_path):
    monkeypatch.delenv("PLAYBOOK_RUNS", raising=False)
    folder = shutil.copytree(FOLDER, tmp_path / "notebooks", ignore=shutil.ignore_patterns("sweeps"))
    if name.startswith("6"):  # Its trials would take minutes.
        write_ladder(folder / "ladder.yaml", folder / "sweeps/ladder")
    pictures, views, printed = run(name, folder)
    assert len(pictures) >= 2
    assert all(view.startswith(("<img", "<iframe")) for view in views)
    assert views or name.startswith(("5", "6"))
    if name.startswith("4"):
        assert "Best layout (predicted)" in pictures[-1]
        assert "jaxtrain train model.preset=llama3-8b --mesh" in views[0] and "data.train=synthetic" in views[0]
    if name.startswith("6"):
        assert "Held-out loss against optimizer.lr" in pictures[0] and "Loss by parameters and tokens" in pictures[1]
    if name.startswith("5"):
        assert "dp=2,tp=2,pp=2 matches one device" in printed
        assert "Estimated step" in pictures[-1] if has_cuda_plugin() else "pip install '.[cuda]'" in printed
