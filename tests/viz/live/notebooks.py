"""The notebooks in a JupyterLab that listens on loopback, used as a newcomer would."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from jaxtrain.analysis.gpu_devices import has_cuda_plugin
from jaxtrain.viz.layouts import mesh
from tests.viz.samples import RUNS, write_ladder

ROOT = Path(__file__).parents[3]
OPTIONS = [
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
    # Nothing may ask the internet for news or updates.
    *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its home folder, which holds copies of the notebooks, and its address."""
    home, token = tmp_path_factory.mktemp("home"), secrets.token_hex()
    shutil.copytree(ROOT / "notebooks", home / "notebooks")
    settings = home / ".jupyter/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    settings.parent.mkdir(parents=True)
    settings.write_text('{"fetchNews": "false"}')  # Or a question about it covers a corner of the window.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("JUPYTER", "XDG_", "PLAYBOOK"))
    }
    environment |= {"HOME": str(home), "JUPYTER_TOKEN": token, "JUPYTER_RUNTIME_DIR": str(home / "runtime")}
    command = [sys.executable, "-m", "jupyterlab", *OPTIONS, str(home / "notebooks")]
    with (home / "log.txt").open("w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as lab:
        try:
            while "is running at" not in (home / "log.txt").read_text():
                assert lab.poll() is None, (home / "log.txt").read_text()
                time.sleep(0.3)
            (record,) = (home / "runtime").glob("jpserver-*.json")
            yield home, f"http://127.0.0.1:{json.loads(record.read_text())['port']}/lab/tree/{{}}?reset&token={token}"
        finally:
            lab.terminate()


class Lab:
    def __init__(self, page):
        self.page = page

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )

    def run_all(self):
        page = self.page
        self.wait_for_kernel()
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts() == []

    def cell(self, text):
        """The code cell that holds this text, with its output scrolled to the top of the window."""
        index = self.page.evaluate(
            """async text => {
                const notebook = jupyterapp.shell.currentWidget.content;
                const matches = ({ model }) => model.type == 'code' && model.sharedModel.source.includes(text);
                const index = notebook.widgets.findIndex(matches);
                notebook.activeCellIndex = index;
                await notebook.scrollToItem(index, 'start');
                return index;
            }""",
            text,
        )
        cell = self.page.locator(f".jp-Cell[data-windowed-list-index='{index}']")
        cell.locator(".jp-OutputArea-output").first.evaluate("output => output.scrollIntoView()")
        return cell

    def edit(self, old, new):
        self.page.evaluate(
            """([old, text]) => {
                const sources = jupyterapp.shell.currentWidget.content.widgets.filter(it => it.model.type == 'code');
                const { sharedModel } = sources.find(it => it.model.sharedModel.source.includes(old)).model;
                sharedModel.source = sharedModel.source.replace(old, text);
            }""",
            [old, new],
        )

    def choose(self, cell, menu, value):
        shown = cell.locator(".widget-html-content")
        before = shown.evaluate("view => view.firstChild.dataset.old = 'true'")
        assert before
        cell.locator(".widget-dropdown").filter(has=self.page.get_by_text(menu, exact=True)).locator(
            "select"
        ).select_option(label=value)
        expect(shown.locator("> [data-old]")).to_have_count(0)
        expect(shown).to_be_visible()

    def assert_nothing_runs_off(self):
        outputs = self.page.locator(".jp-OutputArea-output")
        assert outputs.count() and not any(
            outputs.evaluate_all("all => all.map(it => it.scrollWidth > it.clientWidth + 1)")
        )


@pytest.fixture
def open_notebook(page, server):
    def open_notebook(number):
        home, address = server
        (notebook,) = home.glob(f"notebooks/{number}_*.ipynb")
        page.goto(address.format(notebook.name))
        page.wait_for_selector(".jp-Notebook .jp-Cell")
        return Lab(page)

    yield open_notebook
    page.evaluate(
        "jupyterapp.serviceManager.sessions.shutdown(jupyterapp.shell.currentWidget.sessionContext.session.id)"
    )


def devices_in(frame, colour):
    fills = frame.locator(".cells_marks path").evaluate_all("all => all.map(it => it.getAttribute('fill'))")
    return [index for index, fill in enumerate(fills) if fill == colour]


def test_the_whole_mesh_answers_clicks_at_64_and_at_1024_devices(page, open_notebook, shoot):
    lab = open_notebook(1)
    lab.run_all()
    cell = lab.cell("viz.mesh")
    frame = cell.frame_locator("iframe")

    def click(name):
        frame.locator(f"path[aria-label^='{name}']").first.click()

    expect(frame.locator(".cells_marks path")).to_have_count(64)
    click("GPU 45 ")
    click("layers.mlp.down")
    expect(frame.get_by_text("GPU 45 (node 5, pp 1, dp 1, tp 5) holds")).to_be_visible()
    expect(frame.get_by_text("layer 16–31, mlp 8960–10751, hidden 1024–2047")).to_be_visible()
    expect(frame.locator("svg").get_by_text("layer 16–31, hidden 1024–2047, features 2560–3071")).to_be_visible()
    assert devices_in(frame, mesh.PARTNER) == [37, 53, 61]
    lab.cell("viz.mesh")
    frame.locator("path[aria-label^='GPU 2 ']").hover()
    expect(frame.locator("#vg-tooltip-element")).to_contain_text("layer 0–15, mlp 3584–5375, hidden 0–1023")
    assert frame.locator("body").evaluate(
        "body => document.querySelector('svg.marks').getBoundingClientRect().bottom <= innerHeight"
    )
    shoot("mesh-64")

    for menu, value in (("dp", "32"), ("pp", "4")):
        lab.choose(cell, menu, value)
    expect(frame.locator(".cells_marks path")).to_have_count(1024)
    click("GPU 300 ")
    click("all_gather over tp")
    assert devices_in(frame, mesh.INSIDE) == [296, 297, 298, 299, 301, 302, 303] and not devices_in(frame, mesh.ACROSS)
    click("ppermute over pp")
    assert devices_in(frame, mesh.ACROSS) == [44, 556]
    click("reduce_scatter over dp")
    lab.cell("viz.mesh")
    shoot("mesh-1024")

    lab.choose(cell, "ep", "2")
    expect(cell.locator(".widget-html-content")).to_contain_text("ep=")
    shoot("mesh-refused")
    lab.choose(cell, "ep", "1")
    expect(frame.get_by_text("GPU 300 (node 37, pp 1, dp 5, tp 4) holds")).to_be_visible()
    expect(frame.get_by_text("reduce_scatter over dp runs")).to_be_visible()
    activations = cell.locator(".widget-html-content > img")
    expect(activations).to_have_attribute("alt", re.compile("Activations of llama3-8b on dp=32,tp=8,pp=4"))
    activations.scroll_into_view_if_needed()
    lab.assert_nothing_runs_off()
    shoot("activations")


@pytest.mark.parametrize(("number", "menu", "value"), [(2, "tp", "4"), (3, "schedule", "dualpipe_v")])
def test_a_menu_draws_again(open_notebook, shoot, number, menu, value):
    lab = open_notebook(number)
    lab.run_all()
    cell = lab.cell("viz.explore")
    before = cell.locator(".widget-html-content img").get_attribute("src")
    lab.choose(cell, menu, value)
    assert cell.locator(".widget-html-content img").get_attribute("src") != before
    lab.assert_nothing_runs_off()
    shoot(f"notebook-{number}")


def test_planning_gives_a_command_reads_runs_under_home_and_saves_a_chart(page, server, open_notebook, shoot):
    # As many sizes as the playbook has, which makes the charts wide.
    wide = [f"n{n},playbook-3b,{n},{4 * n},2,1,1,1,8,4096,ok,{9000 - n},50" for n in (1, 2, 4, 8, 16, 32, 64, 128)]
    (server[0] / "my runs.csv").write_text(RUNS + "\n".join(wide))
    lab = open_notebook(4)
    lab.edit('os.environ.get("PLAYBOOK_RUNS")', '"~/my runs.csv"')
    lab.run_all()
    cell = lab.cell("viz.explore")
    lab.choose(cell, "seq_len", "4096")
    cell.get_by_role("button", name="Copy").click()
    expect(cell.get_by_role("button", name="Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    assert command.startswith("jaxtrain train model.preset=llama3-8b --mesh ") and "data.seq_len=4096" in command
    assert "data.train=synthetic" in command
    shoot("plan")
    for menu, value in (("gpus", "8"), ("model", "llama3-405b")):
        lab.choose(cell, menu, value)
    advised = re.search(r"--gpus (\d+)", cell.locator(".widget-html-content").inner_text())[1]
    shoot("plan-advice")
    lab.choose(cell, "gpus", advised)
    expect(cell.get_by_role("button", name="Copy")).to_be_visible()
    for name in ("scatter", "heat_map", "scaling"):
        lab.cell(f"runs.{name}()")
        lab.assert_nothing_runs_off()
        shoot(f"notebook-4-{name}")

    frame = page.frame_locator("iframe[title='my runs.csv']")
    page.locator("iframe[title='my runs.csv']").evaluate("frame => frame.scrollIntoView()")
    frame.locator("body[data-ready=true]").wait_for()
    assert frame.locator("html").evaluate("html => html.scrollWidth <= html.clientWidth")
    frame.locator("[name=nodes]").select_option("4")
    expect(frame.locator("output")).to_have_text("3 of 14 runs")
    frame.locator("body[data-ready=true]").wait_for()
    frame.locator(".vega-embed summary").first.click()
    shoot("notebook-4-report")
    with page.expect_download() as download:
        frame.get_by_text("Save as PNG").first.click(delay=50)
    assert download.value.suggested_filename == "every-run.png"
    assert download.value.path().read_bytes().startswith(b"\x89PNG")


def test_a_changed_model_is_verified_and_a_mistake_in_it_is_caught(page, open_notebook, shoot):
    lab = open_notebook(5)
    lab.run_all()
    expect(lab.cell("verify(tiny")).to_contain_text("dp=2,tp=2,pp=2 matches one device")
    shoot("verified")
    profile = lab.cell("viz.profile")
    if has_cuda_plugin():
        expect(profile.get_by_alt_text("Estimated step on 8 × h100")).to_be_visible()
    else:
        expect(profile).to_contain_text("pip install '.[cuda]'")
    lab.assert_nothing_runs_off()
    shoot("profile")
    lab.edit("jax.nn.relu(up) ** 2", "jax.nn.softmax(up)")
    page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').catch(() => {})")
    error = lab.cell("viz.weights(tiny").locator(".jp-OutputArea-output")
    expect(error).to_contain_text("InputError: tp=2")
    assert "softmax" in error.inner_text() and len(error.inner_text().splitlines()) < 12
    shoot("input-error")


def test_the_cell_that_notebook_5_says_to_save_trains_with_its_command(tmp_path):
    cells = [
        "".join(it["source"]) for it in json.loads((ROOT / "notebooks/5_change_the_model.ipynb").read_text())["cells"]
    ]
    (tmp_path / "wren.py").write_text(next(it for it in cells if "register(Family" in it))
    command = re.search("^jaxtrain train .*", cells[-1], re.MULTILINE)[0]
    subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, check=True)


def test_a_study_runs_from_sweep_to_plan(server, open_notebook, shoot):
    write_ladder(server[0] / "notebooks/ladder.yaml", server[0] / "notebooks/sweeps/ladder")
    lab = open_notebook(6)
    lab.run_all()
    expect(lab.cell("results.against").get_by_alt_text("Held-out loss against optimizer.lr")).to_be_visible()
    shoot("study")
    expect(lab.cell("fit=ladder")).to_contain_text("This extrapolates to")
    lab.assert_nothing_runs_off()
    shoot("study-plan")


@pytest.mark.parametrize("is_trusted", [True, False])
def test_a_saved_notebook_shows_its_last_pictures(page, server, open_notebook, shoot, is_trusted):
    lab, name = open_notebook(1), f"saved-{is_trusted}.ipynb"
    lab.run_all()
    cell = lab.cell("viz.mesh")
    lab.choose(cell, "dp", "2")
    expect(cell.locator(".jaxtrain-saved")).to_contain_text("dp=2")
    expect(cell.locator(".jaxtrain-saved")).to_be_hidden()
    lab.edit("viz.weights(config)", "viz.mesh(config)")
    lab.cell("viz.mesh(config)")
    page.evaluate("jupyterapp.commands.execute('notebook:run-cell')")
    expect(lab.cell("viz.mesh(config)").locator("iframe")).to_be_visible()
    saved = json.loads(page.evaluate("jupyterapp.shell.currentWidget.context.model.toString()"))
    if is_trusted:  # The server signs what it saves.
        page.evaluate(
            "([name, content]) => jupyterapp.serviceManager.contents.save("
            "name, {type: 'notebook', format: 'json', content})",
            [name, saved],
        )
    else:  # As if it came from someone else.
        (server[0] / "notebooks" / name).write_text(
            json.dumps(saved | {"metadata": saved["metadata"] | {"from": "a peer"}})
        )
    page.evaluate("jupyterapp.shell.currentWidget.context.model.dirty = false")
    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    page.goto(server[1].format(name))
    lab.wait_for_kernel()
    cell = lab.cell("viz.explore")
    expect(cell.get_by_alt_text("llama3-8b on dp=2,tp=8,pp=2, ZeRO-1")).to_be_visible()
    if is_trusted:
        expect(cell.get_by_text("model not found")).to_have_count(1)
    expect(cell.get_by_text("model not found")).to_be_hidden()
    cell.locator(".jaxtrain-saved").evaluate("it => it.scrollIntoView()")
    shoot(f"saved-menus-{is_trusted}")
    alone = lab.cell("viz.mesh(config)")
    expect(alone.locator("iframe" if is_trusted else "img")).to_be_visible()
    assert alone.locator("img").is_visible() != is_trusted
    shoot(f"saved-mesh-{is_trusted}")
