import re
from xml.etree import ElementTree

import pytest

from jaxtrain import planner, viz
from jaxtrain.config import load_config
from jaxtrain.errors import InputError

CONFIG = load_config("model.preset=llama3-8b", mesh="dp=16")


def test_memory_bars_are_as_long_as_the_planner_says_and_cross_the_limit_when_they_do_not_fit():
    boxes = viz.memory(CONFIG, "h100", zero=[0, 3], recompute=["full"]).tables["boxes"]
    predictions = [
        planner.predict(CONFIG.replace(parallel={"zero": zero}, train={"recompute": "full"})) for zero in (0, 3)
    ]
    parts = [box for box in boxes if box["tip"]]
    ends = [max(box["x2"] for box in parts if box["y"] == y) for y in sorted({box["y"] for box in parts})]
    start, (limit,) = parts[0]["x"], [box["x"] for box in boxes if box["fill"] == viz.picture.RED]
    for end, prediction in zip(ends, predictions, strict=True):
        expected = prediction.peak_bytes / prediction.cluster.usable_bytes
        assert (end - start) / (limit - start) == pytest.approx(expected, rel=1e-3)
    assert [end < limit for end in ends] == [prediction.fits for prediction in predictions] == [False, True]


def test_a_picture_saves_itself_in_each_format(tmp_path):
    picture = viz.compare({"<b>&": CONFIG})
    for suffix, start in ((".png", b"\x89PNG"), (".PDF", b"%PDF"), (".svg", b"<svg")):
        picture.save(tmp_path / f"picture{suffix}", scale=0.5)
        assert (tmp_path / f"picture{suffix}").read_bytes().startswith(start)
    assert "<b>&" in ElementTree.parse(tmp_path / "picture.svg").getroot().itertext()
    with pytest.raises(InputError, match=r"picture\.png would work"):
        picture.save(tmp_path / "picture.jpg")


def test_a_picture_is_saved_under_the_home_folder_and_a_bad_place_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    picture = viz.ring_masks(1, [2])
    picture.save("~/new/ring.svg")
    assert (tmp_path / "new/ring.svg").read_text().startswith(picture.svg())
    with pytest.raises(InputError, match="Give a file that you can write"):
        picture.save("~/new/ring.svg/ring.svg")


def test_a_menus_command_stays_text_and_a_fault_in_the_users_function_shows():
    widget = viz.explore(lambda count: f"echo <b>{1 // count}", count=[1, 0])
    (menu, _), view = widget.children[0].children, widget.children[1]
    assert "echo &lt;b&gt;1" in view.value
    with pytest.raises(ZeroDivisionError):
        menu.value = 0
    assert "ZeroDivisionError" in view.value and "echo &lt;b&gt;1<" not in view.value


def test_the_altair_chart_is_valid_and_holds_its_data():
    picture = viz.ring_masks(1, [2])
    assert picture.chart.to_dict(validate=True)["datasets"] == picture.tables


def test_a_menu_draws_again_and_shows_what_is_wrong():
    widget = viz.explore(lambda tp=2: viz.weights(load_config(mesh=f"tp={tp}"), "embed"), tp=[1, 2, 3])
    (menu, _), view = widget.children[0].children, widget.children[1]
    first = view.value
    assert menu.value == 2 and re.search('alt="[^"]*tp=2', first)
    menu.value = 3
    assert "tp=3 does not divide model.heads=8" in view.value
    menu.value = 2
    assert view.value == first


def test_the_menus_gain_what_an_error_advises():
    def draw(gpus=8, seq_len=4096):
        if gpus < 1024:
            raise InputError("Nothing fits on 8. What would work: --gpus 1024; or data.seq_len=512; or lora.rank=4.")
        return "done"

    bar, view = viz.explore(draw, gpus=[8, 2048], seq_len=[4096]).children
    gpus, seq_len, _ = bar.children
    assert [list(dict(menu.options).values()) for menu in (gpus, seq_len)] == [[8, 1024, 2048], [512, 4096]]
    assert (gpus.value, seq_len.value) == (8, 4096) and "No menu sets lora.rank" in view.value
    gpus.value = 1024
    assert "done" in view.value


def test_a_plans_picture_names_the_offloading_that_its_memory_rests_on():
    ranked = planner.plan(load_config("model.preset=llama3-1b", "train.offload=optimizer"), 1, top=1)
    assert any(label["text"].endswith("offload optimizer") for label in viz.plan(ranked).tables["labels"])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: viz.memory(CONFIG, zero=[4]), "stages from 0 to 3"),
        (lambda: viz.memory(load_config()), "how many devices"),
        (lambda: viz.compare({}), "nothing to compare"),
    ],
)
def test_what_cannot_be_drawn_is_explained(draw, message):
    with pytest.raises(InputError, match=message):
        draw()
