"""The reports, used with a mouse and with the keyboard."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from jaxtrain import train
from jaxtrain.monitoring.summary import read_summary
from jaxtrain.report import main
from tests.training import SMALL, write_text
from tests.viz.samples import RUNS, write_diverged_run, write_family_of_runs, write_ladder, write_long_run

SPIKE = 4021


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return write_family_of_runs(tmp_path_factory.mktemp("runs"), 10_000)


@pytest.fixture
def show(page, tmp_path):
    """Opens a report, and afterwards checks that it never complained, nor ran off the window."""
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))

    def show(*paths):
        assert main([*map(str, paths), "--out", str(tmp_path / "page.html")]) == 0
        page.goto((tmp_path / "page.html").as_uri())
        settle(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= 1366

    yield show
    assert problems == []


def settle(page):
    page.wait_for_selector("body[data-ready=true]")


def plot(page, chart=0):
    area = page.locator(".curve svg.marks .role-frame.root > g > .background").nth(chart)
    area.scroll_into_view_if_needed()
    return area.bounding_box()


def point(box, across, down=0.5):
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def ranges(page, axis):
    """Each curve's ends on the X or Y axis."""
    labels = page.locator(f".curve [aria-label^='{axis}-axis']").evaluate_all("all => all.map(it => it.ariaLabel)")
    return [re.search("from (.*) to (.*)", label).groups() for label in labels]


def readouts(page):
    return [text.splitlines() for text in page.locator(".readout:visible").all_inner_texts()]


def test_a_long_run_has_one_cursor_a_zoom_and_a_readable_scale(page, show, shoot, runs):
    show(runs / "base")
    assert float(ranges(page, "Y")[0][1]) < 4 and float(ranges(page, "Y")[1][1]) < 2
    page.mouse.move(*point(plot(page), SPIKE / 10_000, 0.01))
    assert readouts(page)[:2] == [["Step 4,021", "47.5000"], ["Step 4,021", "812"]]
    shoot("run")
    page.mouse.move(*point(plot(page, 2), 0.71))
    assert len(readouts(page)) == 5 and len({lines[0] for lines in readouts(page)}) == 1
    shoot("run-lower")

    box = plot(page)
    page.mouse.move(*point(box, 0.39))
    page.mouse.down()
    page.mouse.move(*point(box, 0.41), steps=3)
    page.mouse.up()
    settle(page)
    ((first, last),) = set(ranges(page, "X"))
    assert 3880 < int(first.replace(",", "")) < 3920 and 4080 < int(last.replace(",", "")) < 4120
    shoot("run-zoomed")
    for name, step in (("First step", "4015"), ("Last step", "4025")):
        page.get_by_label(name).fill(step)
        page.keyboard.press("Enter")
        settle(page)
    page.mouse.move(*point(plot(page), 0.3))
    assert readouts(page)[0][0] == "Step 4,018"

    page.mouse.dblclick(*point(plot(page), 0.5))
    settle(page)
    assert set(ranges(page, "X")) == {("1", "10,000")}
    page.get_by_label("Spikes at full height").check()
    settle(page)
    assert float(ranges(page, "Y")[0][1]) > 47


def test_runs_share_axes_and_a_branch_continues_its_parent(page, show, shoot, runs):
    show(runs / "base", runs / "anneal")
    assert page.locator("h1").inner_text() == "2 runs"
    show(runs)
    assert set(ranges(page, "X")) == {("1", "11,000")}
    assert page.locator(".curve .events_marks").first.locator("line").count() == 3
    assert "base resumed from step 5,000 on dp=2, after dp=4" in page.locator("#events").inner_text()
    page.mouse.move(*point(plot(page), 0.85))
    step, *lines = readouts(page)[0]
    own = int(step.removeprefix("Step ").replace(",", "")) - 8000
    assert sorted(line.partition(":")[0] for line in lines) == ["anneal", "base"]
    assert abs(int(re.search(r"its step ([\d,]+)", " ".join(lines))[1].replace(",", "")) - own) < 8
    shoot("runs")
    shoot("runs-whole-page", full_page=True)
    page.select_option("[name='parallel.zero']", "3")
    settle(page)
    assert set(ranges(page, "X")) == {("1", "6,000")} and page.locator("#events").is_hidden()


def test_a_sweeps_curves_name_their_trial(page, show, shoot, tmp_path):
    lines = ["name,gpus,status,tokens_per_s_per_gpu,mfu,folder"]
    for index in range(12):
        write_long_run(tmp_path / f"sweep/trials/{index}/run", 200, spikes=[100] * (index == 5))
        lines.append(f"seed={index},8,ok,{900 + index},0.4,trials/{index}")
    (tmp_path / "sweep/results.csv").write_text("\n".join(lines))
    show(tmp_path / "sweep")
    page.mouse.move(*point(plot(page), 99 / 199, 0.01))
    assert readouts(page)[0][:2] == ["Step 100", "seed=5: 47.5000 · held out, web: 2.9817"]
    swatch = page.locator(".readout:visible i").first.evaluate("it => getComputedStyle(it).backgroundColor")
    assert page.locator(".spikes_marks [aria-label^='Step: 100']").evaluate("it => getComputedStyle(it).fill") == swatch
    shoot("sweep")


def test_a_csvs_page_agrees_with_its_filters(page, show, shoot, tmp_path):
    def headline():
        return dict(zip(*(page.locator(f"#figures {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))

    (tmp_path / "runs.csv").write_text(RUNS)
    show(tmp_path / "runs.csv")
    markers = page.locator("#charts .card:first-child .role-mark path")
    page.locator("#charts .card:first-child path[aria-label='third']").hover(force=True)
    tooltip = page.locator("#vg-tooltip-element.visible")
    expect(tooltip).to_contain_text("out of memory")
    assert not re.search("null|NaN|undefined|MFU", tooltip.inner_text())
    shoot("csv")

    page.select_option("[name=nodes]", "4")
    for leave_and_return in (lambda: None, page.reload, lambda: (page.goto("about:blank"), page.go_back())):
        leave_and_return()
        settle(page)
        assert (
            page.input_value("[name=nodes]") == "4" and markers.count() == page.locator("#runs tbody tr").count() == 2
        )
        assert headline().items() >= {"Runs": "2", "Finished": "1", "Best tokens/s per GPU": "5,500"}.items()
    shoot("csv-filtered")

    page.select_option("[name=tp]", "8")
    settle(page)
    assert page.get_by_text("No run matches").is_visible() and headline()["Best MFU"] == "–"
    shoot("csv-no-match")
    page.get_by_role("button", name="Clear filters").click()
    settle(page)
    assert markers.count() == 6 and headline()["Runs"] == "6"


def test_a_diverged_run_says_so_and_marks_its_skipped_steps(page, show, shoot, tmp_path):
    show(write_diverged_run(tmp_path / "made-up"))
    assert page.locator("#alert").inner_text() == "This run diverged: from step 31, the gradient is not finite."
    assert page.locator("#alert").bounding_box()["y"] < page.locator("#figures").bounding_box()["y"]
    page.mouse.move(*point(plot(page), 11 / 49))
    assert readouts(page)[0][-1] == "made-up skipped step 12: gradient spike"
    shoot("diverged", full_page=True)

    out, held_out = tmp_path / "real", write_text(tmp_path / "held.jsonl")
    settings = ["train.steps=60", "optimizer.lr=300", f"data.eval={held_out}", "train.eval_every=7"]
    assert train.main([*SMALL, *settings, "--out", str(out)]) == 3
    show(out)
    figures = dict(zip(*(page.locator(f"#figures {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert (figures["Status"], figures["Goodput"]) == ("Diverged", "0.0%")
    assert figures["Held-out loss (eval) at step 21"] == f"{read_summary(out).eval['eval']['loss']:.4f}"
    shoot("diverged-real", full_page=True)


def test_several_runs_stay_readable_beside_one_that_diverged(page, show, shoot, tmp_path):
    rates, name = ["1e-05", "0.0003", "0.001", "0.01", "0.03"], "llama-with-a-long-name-lr{}-seed0".format
    for lr in rates:
        write_long_run(tmp_path / "runs" / name(lr), 50, f"optimizer.lr={lr}")
    write_diverged_run(tmp_path / "runs" / name(300))
    show(tmp_path / "runs")
    assert [float(top.replace("−", "-")) < 13 for _, top in ranges(page, "Y")[:2]] == [True, True]
    labels = [f"lr{lr}" for lr in (*rates, 300)]
    assert page.locator(".curve .role-legend-label").all_text_contents()[:6] == labels
    assert page.locator("[name='optimizer.lr'] option").all_inner_texts() == ["all", *rates, "300.0"]
    page.get_by_role("button", name="optimizer.lr").click()
    assert page.locator("#runs td:last-child").all_inner_texts() == [*rates, "300.0"]
    page.mouse.move(*point(plot(page), 9 / 49))
    assert sorted(line.partition(":")[0] for line in readouts(page)[0][1:]) == sorted(labels)
    shoot("rates", full_page=True)
    page.get_by_label("lr300", exact=True).uncheck()
    page.reload()
    settle(page)
    assert "lr300" not in page.locator(".curve .role-legend-label").all_text_contents()
    assert not page.get_by_label("lr300", exact=True).is_checked()


def test_the_keyboard_does_all_that_the_mouse_does(page, show, shoot, runs):
    def type_steps(first, last):
        page.get_by_label("First step").focus()
        page.keyboard.press("Control+a")
        page.keyboard.type(first)
        page.keyboard.press("Tab")
        settle(page)
        page.keyboard.type(last, delay=60)
        page.keyboard.press("Enter")
        settle(page)

    show(runs)
    for span in (("10", "20"), ("22", "28"), ("23", "27")):
        type_steps(*span)
        assert set(ranges(page, "X")) == {span}
    page.reload()
    settle(page)
    assert set(ranges(page, "X")) == {("23", "27")}
    page.get_by_label("other", exact=True).focus()
    for key in ("Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    step, first, second = readouts(page)[0]
    assert step == "Step 25" and first.startswith("base: ")
    page.keyboard.press("ArrowDown")
    assert readouts(page)[0][1] == second
    shoot("keyboard")
    for key, span in (("Escape", ("1", "11,000")), ("+", ("1", "2,775"))):
        page.keyboard.press(key)
        settle(page)
        assert set(ranges(page, "X")) == {span} and readouts(page)[0][0].startswith("Step 2")


def test_a_csvs_search_finds_what_the_page_shows(page, show, tmp_path):
    (tmp_path / "runs.csv").write_text(RUNS.replace("6000.5", "6028.4"))
    show(tmp_path / "runs.csv")
    found = {"tp8": ["second"], "6028": ["first"], "6,028": ["first"], "oom": ["third", "sixth"], "dp3": []}
    for words, names in (found | {"memory 80b": ["sixth"], "zero-1 pp=2": ["fourth"]}).items():
        page.get_by_label("Search").fill(words)
        assert page.locator("#runs td:first-child").all_text_contents() == names, words


def test_a_studys_best_trial_follows_its_filters(page, show, shoot, tmp_path):
    show(write_ladder(Path(__file__).parents[3] / "notebooks/ladder.yaml", tmp_path / "ladder"))
    star, first = page.locator(".best_marks path").first, page.locator("#runs td:nth-child(2)").first
    assert star.get_attribute("aria-label") == first.inner_text() == "large tokens=400000 lr=0.008"
    shoot("ladder", full_page=True)
    page.select_option("[name='model.hidden']", "16")
    settle(page)
    assert star.get_attribute("aria-label") == first.inner_text() == "small tokens=400000 lr=0.008"
