"""What a family defines is used or refused, and an error in its code shows its own lines."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxtrain import explain
from jaxtrain.config import resolve
from jaxtrain.errors import InputError
from jaxtrain.families import Family, register
from jaxtrain.model import MLP, Decoder, Embedding, Head, Layers, RMSNorm, keep, weight
from jaxtrain.parallel.layout import Layout
from jaxtrain.parallel.one_rule.plain_operations import PlainOperations
from tests.own_models.layers import Kit, config_of, family


def built(change):
    """A config whose family is a plain one, with the arguments of its Decoder that `change` returns."""

    def build(sizes):
        layers = Layers(MLP(sizes), sizes.model.layers)
        parts = {"embed": Embedding(sizes), "layers": layers, "final_norm": RMSNorm(sizes), "head": Head(sizes)}
        parts |= change(sizes, parts)
        return parts.pop("kind", Decoder)(**parts)

    register(Family("changed", build))
    return resolve(config_of("changed"))


def with_attribute(module, name, value):
    setattr(module, name, value)
    return module


def with_value(sizes, parts):
    parts["final_norm"].weight.set_value(jnp.full(sizes["hidden"], 0.5))
    return {}


class ScaledHead(Head):
    def __call__(self, x):
        return 0.5 * x @ self.weight[...].T


class NormedEmbedding(Embedding):
    def __call__(self, ids):
        return jax.nn.standardize(self.weight[ids])


class InheritsCall(NormedEmbedding):
    pass


class HeadWithBias(Head):
    def __init__(self, sizes):
        super().__init__(sizes)
        self._bias = weight(sizes, "vocab")


class AsInPyTorch(Head):
    def forward(self, x):
        return x


class OwnForward(Decoder):
    def __call__(self, ids):
        return ids


class WideEmbedding(Embedding):
    """It only chooses arguments, which is all that a subclass can do."""

    def __init__(self, sizes):
        super().__init__(sizes, self.root_of(sizes["hidden"]))

    def root_of(self, width):
        return width**0.5


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda sizes, _: {"head": ScaledHead(sizes)}, "the table `head` is split over the devices"),
        (lambda sizes, _: {"embed": NormedEmbedding(sizes)}, r"gets its rows from `ops.look_up\(table\)`"),
        (lambda sizes, _: {"embed": InheritsCall(sizes)}, "the table `embed` is split over the devices"),
        (lambda *_: {"enter": lambda x, zeros: (x, 1.0)}, "must be an array of floats"),
        (lambda sizes, _: {"layers": Layers(MLP(sizes), 2, at=[0])}, "layers has 2 layers, but its `at` lists 1"),
        (lambda sizes, _: {"layers": Layers(MLP(sizes), 2, at=[0, 2])}, "a layer at 2: they run from 0 to 1"),
        (lambda sizes, _: {"layers": Layers(MLP(sizes), 2, at=[1, 1])}, "another layer is there"),
        (lambda sizes, _: {"head": AsInPyTorch(sizes)}, "head has the attribute `forward`"),
        (lambda sizes, _: {"layers": Layers(nnx.Module(), 2)}, "needs a `__call__` method"),
        (lambda sizes, _: {"kind": OwnForward}, "OwnForward.__call__ .* would never be called"),
        (lambda sizes, _: {"head": HeadWithBias(sizes)}, "head has the attribute `_bias`"),
        (lambda sizes, _: {"head": with_attribute(Head(sizes), "scale", 0.5)}, "head has the attribute `scale`"),
        (lambda sizes, _: {"head": nnx.Linear(16, 67, rngs=sizes.rngs)}, "must be jaxtrain's Head"),
        (lambda sizes, _: {"head": Head(sizes, soft_cap=0)}, "soft_cap must be None or above 0"),
        (lambda sizes, _: {"embed": Embedding(sizes, weight(sizes, "hidden"))}, "scale must be a plain number"),
        (lambda _, parts: {"head": with_attribute(parts["head"], "weight", parts["embed"].weight)}, "model.tied=true"),
        (lambda sizes, _: {"first_norm": RMSNorm(sizes)}, r"first_norm=Layers\(layer, 1\)"),
        (lambda sizes, _: {"layers": Layers([MLP(sizes), MLP(sizes)], 2)}, "must be one nnx.Module"),
        (lambda sizes, _: {"final_norm": RMSNorm(sizes, "vocab")}, "final_norm.weight has the axis vocab"),
        (with_value, "final_norm.weight is given a value"),
    ],
)
def test_a_part_that_would_be_ignored_is_refused(change, said):
    with pytest.raises(InputError, match=said):
        built(change)


def test_a_subclass_that_only_chooses_arguments_is_taken_and_so_is_an_epsilon_of_zero():
    config = built(lambda sizes, _: {"embed": WideEmbedding(sizes), "final_norm": RMSNorm(sizes, eps=0.0)})
    blueprint = Layout(config).blueprint
    normed = blueprint.outer["final_norm"].run({"final_norm": jnp.ones(16)}, jnp.full((1, 16), 1e-4))
    assert blueprint.outer["embed"].bind({"embed": jnp.ones(1)}).scale == 4 and normed == pytest.approx(1)


def test_a_key_that_only_the_check_reads_still_has_no_effect():
    family("dense", MLP)
    with pytest.raises(InputError, match=r"model\.experts has no effect"):
        config_of("dense", settings="model.experts=4")


def with_layer(function, mesh="dp=1"):
    family("called", lambda sizes: Kit(sizes, function))
    return resolve(config_of("called", mesh))


def running_mean(m, x, ops):
    m.closed_gate[...] = x.mean((0, 1))
    return x


def adds_a_variable(m, x, ops):
    m.size = nnx.data(nnx.Intermediate(x.sum()))
    return x


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (running_mean, "layers.closed_gate is set while the model runs"),
        (adds_a_variable, "layers.size is set while the model runs"),
        (lambda m, x, ops: keep(x, "cheep"), "Did you mean cheap"),
        (lambda m, x, ops: x * ops.of_this_layer([1, 2, 3]), "3 entries, and needs one for each of the model's 2"),
        (
            lambda m, x, ops: m.through_heads(x, ops, lambda q, kv: ops.attend(q, kv, kv, window=[4])),
            "window is given 1",
        ),
        (lambda m, x, ops: ops.sum_over("expert", x), "sum_over has no axis expert"),
    ],
)
def test_a_call_that_would_be_ignored_or_misread_is_refused(function, said):
    with pytest.raises(InputError, match=said):
        with_layer(function)


def test_a_layers_reports_of_one_name_add_up():
    ops = PlainOperations(None, 0, range(1), None, None, None, 0)
    for total in (2.0, 3.0):
        ops.report("size", total, loss_weight=0.5)
    assert (ops.reports["size"], ops.extra_loss) == (5, 2.5)


def helper(x):
    return x.reshape(7, 7)


def test_a_bug_in_a_layer_shows_its_own_frames_and_no_others():
    with pytest.raises(InputError) as error:
        with_layer(lambda m, x, ops: helper(x), "tp=2")
    first, *frames, last = str(error.value).splitlines()
    assert [line.split()[-1] for line in frames[::2]][::2] == ["Kit.__call__", "helper"] and len(frames) == 6
    assert frames[-1].strip() == "return x.reshape(7, 7)" and last.startswith("TypeError: cannot reshape")
    assert "tp" not in first


def test_so_does_one_that_only_the_runs_precision_brings_out(capsys):
    def carries_fp32(m, x, ops):
        return jax.lax.scan(lambda state, _: (state * m.closed_gate, None), x, length=2)[0]

    with_layer(carries_fp32)
    assert explain.main(["model.family=called", "train.precision=bf16"]) == 2
    printed = capsys.readouterr().err
    assert "in test_so_does_one" in printed and "bfloat16" in printed and len(printed.splitlines()) < 15
