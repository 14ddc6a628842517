"""A model type of the user's own: its names, prefixes and reshaping, and the built-in names that it takes."""

import dataclasses
import json
import runpy

import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file

from jaxtrain.checkpoints.importing import import_weights
from jaxtrain.config import load_config
from jaxtrain.convert import convert
from jaxtrain.errors import InputError
from jaxtrain.families import Family, InputFirst, ModelConfig, ModelType, Reshaped, llama, preset, register, registry
from jaxtrain.families.registry import blueprint_of
from jaxtrain.huggingface.architectures import config_json
from jaxtrain.huggingface.weights.adapters import read_adapters
from jaxtrain.huggingface.weights.stored_model import StoredModel
from jaxtrain.huggingface.weights.tensor_names import TensorNames
from jaxtrain.model import MLP, Attention, Decoder, Embedding, Head, Layers, weight
from tests.engine.saved_runs import Bench
from tests.families.own import EXAMPLES
from tests.huggingface_models import load_model, save_model
from tests.sampled import logits_of

SHAPE = ("model.layers=3", "model.hidden=8", "model.heads=2", "model.kv_heads=2", "model.mlp=6", "data.seq_len=8")


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", dict(registry.all_families()))


class Settings(ModelConfig):
    wide_layers: tuple[int, ...] = (0, 2)


class TwoTables(Embedding):
    def __init__(self, sizes):
        super().__init__(sizes)
        self.second = weight(sizes, "vocab hidden", "embedding")

    def __call__(self, ops):
        return ops.look_up(self.weight) + ops.look_up(self.second)


def build(sizes):
    wide = sizes.model.wide_layers
    return Decoder(
        embed=TwoTables(sizes),
        wide=Layers(llama.Block(sizes, Attention(sizes), MLP(sizes.where(mlp=10))), len(wide), at=wide),
        layers=Layers(llama.Block(sizes, Attention(sizes), MLP(sizes)), sizes.model.layers - len(wide)),
        final_norm=nnx.LayerNorm(sizes["hidden"], rngs=sizes.rngs),
        head=Head(sizes),
    )


def by_heads(model, *weights):
    return np.concatenate([it.T.reshape(model.heads, -1, model.hidden) for it in weights], 1).reshape(-1, model.hidden)


TENSORS = {
    "embed": "backbone.tokens.weight",
    "embed.second": "backbone.second.weight",
    "final_norm.scale": "backbone.ln.weight",
    "final_norm.bias": Reshaped("backbone.ln.bias", lambda model, bias: bias[None, None]),
    "head": "output.weight",
    "attention_norm": Reshaped("ln_1", lambda model, scale: scale - 1, read=lambda model, offset: offset + 1),
    "mlp_norm": "backbone.norms.{layer}",
    ("attention.v", "attention.q", "attention.k"): Reshaped("attn.vqk.weight", by_heads),
    "attention.out": "attn.o_proj.weight",
    "mlp.gate": InputFirst("mlp.gate"),
    "mlp.up": "mlp.up_proj.weight",
    "wide.mlp.up": Reshaped(("mlp.even", "mlp.odd"), lambda model, up: (up[:, ::2].T, up[:, 1::2].T)),
    "layers.mlp.down": "mlp.down_proj.weight",
    "wide.mlp.down": "mlp.out.weight",
}
ODD = ModelType(
    "odd",
    "OddForCausalLM",
    TENSORS,
    keys={"hidden": "n_embd", "layers": "n_layer"},
    prefix={"wide": "backbone.wide.{index}.", "layers": "backbone.h.{layer}."},
    layer_types={"wide": "wide_layers", "narrow": None},
)


def with_type(**changes):
    register(Family("odd", build, Settings, model_types=[dataclasses.replace(ODD, **changes)]))


def exported(folder, *settings, shape=SHAPE, **options):
    """The weights of a run, which is saved in `folder` with its export."""
    bench = Bench(*settings, shape=shape)
    bench.save(folder / "run", 1)
    convert(folder / "run", folder / "out", notify=lambda message: None, **options)
    return {name: np.asarray(values) for name, values in bench.state(1).weights.items()}


@pytest.mark.slow
def test_an_export_has_the_stated_tensors_and_any_region_reads_back(tmp_path):
    with_type()
    ours, theirs = exported(tmp_path, "model.family=odd"), load_file(tmp_path / "out/model.safetensors")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["layer_types"], config["n_embd"], "hidden_size" in config) == (["wide", "narrow", "wide"], 8, False)
    for tensor, expected in {
        "backbone.wide.1.mlp.odd": ours["wide.mlp.up"][1, :, 1::2].T,
        "backbone.wide.1.mlp.gate": ours["wide.mlp.gate"][1],
        "backbone.h.1.mlp.up_proj.weight": ours["layers.mlp.up"][0].T,
        "backbone.h.1.ln_1": ours["layers.attention_norm"][0] - 1,
        "backbone.norms.2": ours["wide.mlp_norm"][1],
        "backbone.ln.bias": ours["final_norm.bias"].reshape(1, 1, 8),
        "output.weight": ours["head"],
    }.items():
        np.testing.assert_array_equal(theirs[tensor], expected, strict=True)
    np.testing.assert_array_equal(theirs["backbone.h.1.attn.vqk.weight"][16:20], ours["layers.attention.q"][0, :, 4:].T)
    stored = StoredModel(load_config(f"model.init_from={tmp_path / 'out'}").model)
    for name, values in ours.items():
        region = tuple(slice(size // 2, size) for size in values.shape)
        np.testing.assert_allclose(stored.read(name), values, rtol=0, atol=2e-7 * ("attention_norm" in name))
        np.testing.assert_array_equal(stored.read(name, region), stored.read(name)[region])
    grown = StoredModel(load_config(f"model.init_from={tmp_path / 'out'}", "model.vocab=300").model).read(
        "embed.second"
    )
    assert len(grown) == 300 and np.array_equal(grown[:257], ours["embed.second"])


@pytest.mark.slow
def test_adapters_go_to_peft_and_back_unless_their_weight_is_reshaped(tmp_path):
    with_type()
    exported(tmp_path, "model.family=odd")
    base = f"model.init_from={tmp_path / 'out'}"
    ours = exported(tmp_path / "plain", base, "lora.rank=2", "lora.targets=o_proj", adapter=True)
    again = read_adapters(load_config(base, f"lora.init_from={tmp_path / 'plain/out'}"))
    assert len(again) == 4 and all(np.array_equal(values, ours[name]) for name, values in again.items())
    with pytest.raises(InputError, match=r"wide\.attention\.v.* in another shape"):
        exported(tmp_path / "fused", base, "lora.rank=2", "lora.targets=vqk", adapter=True)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"attention.out": None}, 'Add "wide.attention.out" to its spelling'),
        ({"attention.out": "mlp.out.weight"}, "puts wide.attention.out and wide.mlp.down in .* differ"),
        ({"mlp_norm": Reshaped("ln_1", lambda model, it: it)}, "makes backbone.wide.0.ln_1 twice"),
        ({"mlp_norm": Reshaped("n", lambda model, it: it + 1)}, "so give read as well"),
        ({"mlp_norm": Reshaped("n", lambda model, it: it + 1, lambda model, it: it)}, "does not give back"),
        ({"mlp_norm": Reshaped("n", lambda model, it: it, lambda model, it: it[None])}, "read gives the shapes"),
        ({"mlp_norm": Reshaped(("n", "m"), lambda model, it: it)}, "returns 1 arrays, not 2"),
        ({"mlp_norm": Reshaped("n", lambda model, it: it.reshape(7))}, r"(?s)running the Reshaped of n.*reshape\(7\)"),
        ({"mlp_norm": None, ("mlp_norm", "mlp_nrom"): Reshaped("n", by_heads)}, "mlp_nrom, which is no weight"),
        ({("mlp.gate", "mlp.up"): "mlp.both"}, "Give one weight and one tensor, or Reshaped"),
    ],
)
def test_a_faulty_table_is_refused_by_name(entries, message):
    with pytest.raises(InputError, match=message):
        with_type(spellings={key: value for key, value in (TENSORS | entries).items() if value})
        model = load_config("model.family=odd", *SHAPE).model
        names = TensorNames.published(model, registry.find_family("odd").model_types[0])
        weights = names.blueprint.weights
        assert names.shapes
        list(names.write(lambda name, index: np.ones(weights[name].shape)[index], np.float32))


@pytest.mark.parametrize(
    ("kinds", "message"),
    [(None, "layer_types is missing"), (["wide"], "1 entries, for n_layer=3"), (["mamba"] * 3, "Only wide and narrow")],
)
def test_layer_types_must_be_the_types_own(tmp_path, kinds, message):
    with_type()
    written = config_json(load_config("model.family=odd", *SHAPE).model, 8)
    (tmp_path / "config.json").write_text(json.dumps(written | {"layer_types": kinds}))
    with pytest.raises(InputError, match=message):
        load_config(f"model.init_from={tmp_path}")


def test_a_key_that_the_family_lacks_is_named():
    with pytest.raises(InputError, match="Did you mean wide_layers"):
        with_type(layer_types={"wide": "wide_layer"})


def test_a_users_preset_and_type_win_but_change_no_default(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_json(load_config().model, 8)))
    mine = dict.fromkeys(("tiny", "tiny-gemma"), preset((1, 8, 2, 2, 8, 257), (1, 8), 1.0))
    register(Family("mine", llama.build, presets=mine, model_types=[llama.LLAMA]))
    chosen = ("model.preset=tiny", "model.preset=tiny-gemma", f"model.init_from={tmp_path}")
    assert [load_config(each).model.family for each in chosen] == ["mine"] * 3
    assert (load_config().model.family, load_config("model.family=gemma").model.hidden) == ("llama", 128)
    with pytest.raises(InputError, match="the family mine already has the preset tiny"):
        register(Family("other", llama.build, presets=mine))


@pytest.mark.slow
def test_a_users_family_replaces_a_built_in_one_which_never_reads_its_checkpoints(tmp_path, monkeypatch):
    built_in = dict(registry.all_families())
    register(Family("llama", build, Settings, model_types=[ODD]))
    assert "wide.mlp.up" in exported(tmp_path)
    monkeypatch.setattr(registry, "_registered", built_in)
    with pytest.raises(InputError, match=r"a family of your own called llama.*--import"):
        convert(tmp_path / "run", tmp_path / "again")


@pytest.mark.slow
def test_the_example_type_computes_what_transformers_does_and_exports_it(tmp_path):
    runpy.run_path(str(EXAMPLES / "lfm2.py"))
    kinds = {"layer_types": ["conv", "full_attention", "conv"], "conv_bias": False, "tie_word_embeddings": True}
    reference = save_model(tmp_path / "source", "lfm2", **kinds, conv_L_cache=4, block_auto_adjust_ff_dim=False)
    source, ids = f"model.init_from={tmp_path / 'source'}", np.arange(3, 12, dtype=np.int32)[None]
    model = load_config(source).model
    imported = {name: StoredModel(model).read(name) for name in blueprint_of(model).weights}
    saved = exported(tmp_path, source, shape=())
    for weights, theirs in ((imported, reference), (saved, load_model(tmp_path / "out"))):
        logits = theirs(torch.tensor(ids, dtype=torch.long)).logits.detach()
        np.testing.assert_allclose(logits_of(model, weights, ids), logits, rtol=0, atol=1e-4)
    assert load_config(f"model.like={tmp_path / 'source'}", "model.layers=2").model.attention_layers == (1,)


@pytest.mark.slow
def test_the_example_hybrid_is_exported_and_imported_onto_a_pipeline_unchanged(tmp_path):
    runpy.run_path(str(EXAMPLES / "hybrid.py"))
    tensors = llama.TENSORS | {
        "mixer_norm": "input_layernorm.weight",
        **{f"attending.mixer.{name}": f"self_attn.{name}_proj.weight" for name in ("q", "k", "v", "out")},
        ("mixer.q", "mixer.k", "mixer.v", "mixer.decay"): Reshaped("linear_attn.in_proj.weight", by_heads),
        "mixer.taps": Reshaped("linear_attn.conv1d.weight", lambda model, taps: taps[:, None]),
        "mixer.out": "linear_attn.out_proj.weight",
    }
    kind = ModelType("plover", "PloverForCausalLM", tensors, keys={"pattern": "hybrid_pattern"})
    register(dataclasses.replace(registry.find_family("plover"), model_types=[kind]))
    ours = exported(tmp_path, "model.family=plover", "model.layers=5", "model.pattern=RARRA")
    convolutions = [name for name in load_file(tmp_path / "out/model.safetensors") if "conv1d" in name]
    assert sorted(convolutions) == [f"model.layers.{n}.linear_attn.conv1d.weight" for n in (0, 2, 3)]
    program = Bench(f"model.init_from={tmp_path / 'out'}", shape=(), mesh="tp=2,pp=2").program
    placed = import_weights(program)
    assert placed.keys() == ours.keys()
    for name, values in ours.items():
        np.testing.assert_array_equal(program.placement.to_portable(name, placed[name]), values)
