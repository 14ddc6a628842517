import pytest

from jaxtrain import viz
from jaxtrain.config import load_config
from jaxtrain.report import main
from tests.viz.browser import CHROMIUM, chromium
from tests.viz.samples import RUNS, write_run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")]
MARKUP = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1><!--"
MARKERS = "#charts .card:first-child .role-mark path"
HEAT_MAP = "#charts .card:nth-child(2) .role-mark text"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, and afterwards checks that it neither complained nor asked for anything."""
    page = tmp_path / "page.html"

    def show(source):
        if isinstance(source, viz.Picture):
            source.save(page)
        else:
            assert main([str(source), "--out", str(page)]) == 0
        browser.open(page)

    yield show
    assert browser.evaluate("window.ran") is None
    assert browser.problems == []
    assert browser.requests == [page.as_uri()]


def test_runs_are_drawn_filtered_and_sorted_and_their_names_stay_text(browser, show, tmp_path):
    (tmp_path / "runs.csv").write_text(RUNS.replace("first", MARKUP).replace("fifth", "'=1+1"))
    show(tmp_path / "runs.csv")
    assert browser.texts("#runs td:first-child")[:3] == ["=1+1", MARKUP, "fourth"]
    assert len(browser.texts(MARKERS)) == 6
    assert {"dp2 tp4", "dp8 tp2 pp2", "dp8", "out of memory"} <= set(browser.texts(HEAT_MAP))
    assert "dp1" not in browser.texts(HEAT_MAP) and "tp8" not in browser.texts(HEAT_MAP)
    assert {MARKUP, "6,001", "dp2 tp4 · ZeRO-1 · mb 1"} <= set(browser.hover(f"{MARKERS}[aria-label*='onerror']"))

    browser.choose("zero", "0")
    assert len(browser.texts(MARKERS)) == 4
    assert "tp8" in browser.texts(HEAT_MAP)
    assert browser.texts("output") == ["4 of 6 runs"]
    assert browser.texts("dd")[:3] == ["4", "2", "2"]
    browser.evaluate("document.querySelector('th button').click()")
    assert browser.texts("#runs td:first-child") == ["=1+1", "second", "sixth", "third"]

    for menu, value, titles in (("outcome", "out of memory", ["Every run", "Best layout"]), ("dp", "2", [])):
        browser.choose(menu, value)
        assert browser.texts(".card:not([hidden]) .role-title-text") == titles


def test_a_run_shows_its_curves(browser, show, tmp_path):
    show(write_run(tmp_path / "<script>"))
    assert browser.texts("h1") == ["<script>"]
    assert "Held-out loss (<b>held</b>)" in browser.texts("dt")
    titles = " ".join(browser.texts(".role-title-text"))
    assert all(word in titles for word in ("Loss", "Gradient norm", "Throughput", "MFU", "Expert load"))
    browser.point_at("#charts .role-mark.mark-symbol path[aria-label*='held']")
    readouts = browser.texts(".readout")
    assert readouts[0] == "Step 402.6325 · held out, <b>held</b>: 2.7500"
    assert len(readouts) == 5 and all(readout.startswith("Step 40") for readout in readouts)


def test_a_sweep_with_no_finished_trial_still_has_a_page(browser, show, tmp_path):
    rows = [
        "name,gpus,status,tokens_per_s_per_gpu,mfu,reason",
        "a,8,crash,,,<i>why</i>",
        "b,,invalid,,,no",
        "c,8,pending,,,",
    ]
    (tmp_path / "results.csv").write_text("\n".join(rows))
    show(tmp_path)
    assert browser.texts("td.reason") == ["<i>why</i>", "no", ""]
    assert browser.texts(HEAT_MAP) == ["crashed"]


def test_a_saved_picture_has_tooltips(browser, show):
    show(viz.weights(load_config(mesh="tp=2"), "embed"))
    browser.hover(".mark-rect path:last-child")
    assert browser.texts("#vg-tooltip-element") == ["embed on GPU 1: vocab 129–256, hidden 0–127"]
