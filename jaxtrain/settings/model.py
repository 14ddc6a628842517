"""The `model` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from jaxtrain.errors import InputError
from jaxtrain.settings.rope import RopeScaling
from jaxtrain.settings.section import Count, Length, NonNegative, Positive, Section, Size

MOST_LAYERS = 10_000
MOST_PREDICTORS = 8
# Of heads or experts in a layer.
MOST_PARTS = 1 << 16
# The 257 ids of `bytes`, with room for padding.
LARGEST_BYTE_VOCAB = 512
Heads = Annotated[Size, Field(le=MOST_PARTS)]
# Of a short convolution.
Taps = Annotated[Size, Field(ge=2, le=64)]


class ModelConfig(Section):
    """The keys that all families share. A family refuses one that it has no use for, and may add its own."""

    family: str = "llama"
    """The code that builds the model: see [Your own model](models.md). A preset, `init_from` or `like` sets it."""
    preset: str | None = None
    """A built-in architecture (`tiny` if none is named). The other keys override it."""
    init_from: str | None = None
    """A Hugging Face folder or name to take the weights from. It sets the whole architecture; `vocab` may grow."""
    like: str | None = None
    """A Hugging Face folder or name to take [the architecture alone](huggingface.md#from-scratch) from. The other keys
    override it."""
    export_as: str | None = None
    """The `model_type` that `convert` writes, if that holds the model. By default that of `like`, or the plainest."""
    layers: Annotated[Size, Field(le=MOST_LAYERS)]
    """Transformer blocks."""
    hidden: Length
    """Width of the residual stream."""
    heads: Heads
    """Query heads."""
    kv_heads: Heads
    """Key/value heads; must divide `heads`."""
    head_dim: Length
    """Width of a head; `hidden / heads` unless given."""
    mlp: Length
    """Width of the SwiGLU block, or of each expert."""
    vocab: Annotated[Size, Field(le=2**31)]
    """Vocabulary size."""
    tied: bool = False
    """Use the embedding table as the output head."""
    rope_base: Positive = 10000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScaling | None = None
    """Long-context stretching of the rotary frequencies."""
    rope_fraction: Annotated[Positive, Field(le=1)] = 1.0
    """The share of each head that is rotated (Phi-4-mini, GLM-4.5)."""
    no_rope_layers: tuple[Count, ...] = ()
    """The layers, counted from 0, that have no rotary embedding (SmolLM3)."""
    local_rope_base: Positive | None = None
    """A base of their own for the layers with a window, which `rope_scaling` then leaves alone (Gemma 3, OLMo 3)."""
    norm_eps: Positive = 1e-5
    """RMSNorm's epsilon."""
    qkv_bias: bool = False
    """Biases on the query, key and value projections (Qwen2)."""
    out_bias: bool = False
    """A bias on the attention's output projection."""
    qk_norm: bool = False
    """RMSNorm on each query and key head (Qwen3)."""
    sliding_window: Size | None = None
    """A query sees only this many of the latest keys, its own included."""
    global_layers: tuple[Count, ...] = ()
    """The layers, counted from 0, that have no window."""
    init_std: Positive = 0.02
    """Standard deviation of the initial matrices; those that write to the residual stream get it over √(2·layers)."""
    mup_base_hidden: Length | None = None
    """Turns on [muP](studies.md#mup): `init_std` and `optimizer.lr` are then those of a model of this width."""
    experts: Annotated[Count, Field(le=MOST_PARTS)] = 0
    """Routed experts per layer; 0 is a dense model."""
    top_k: Size = 2
    """Experts per token."""
    shared_experts: Annotated[Count, Field(le=MOST_PARTS)] = 0
    """Experts that every token passes through."""
    router: Literal["softmax", "sigmoid"] = "softmax"
    """How router logits become scores."""
    normalize_top_k: bool = True
    """Rescale a token's chosen scores to sum to 1."""
    router_scale: Positive = 1.0
    """Multiplies the routed experts' output."""
    expert_groups: Size = 1
    """Node-limited routing: the experts form this many consecutive groups."""
    top_groups: Size = 1
    """Node-limited routing: a token picks its experts from this many groups."""
    balance_loss: NonNegative = 0.01
    """Weight of the balance loss, summed over layers. An imported model has its publisher's."""
    balance_over: Literal["sequence", "batch"] = "sequence"
    """Where it asks for an even load: in each row, or over a whole step, which takes one more forward pass."""
    router_z_loss: NonNegative = 0.0
    """Weight of the router's z-loss, summed over layers."""
    balance_bias_rate: NonNegative = 0.0
    """DeepSeek-V3's balancing: how far each expert's routing bias moves per step."""
    mtp_layers: Annotated[Count, Field(le=MOST_PREDICTORS)] = 0
    """Layers of [multi-token prediction](models.md#multi-token-prediction). An import takes its folder's."""
    mtp_weight: NonNegative = 0.1
    """Weight of their mean loss. An import has its publisher's. At 0 they do not run, and an export still has them."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_divides(self, "kv_heads", "heads")
        if self.head_dim % 2:
            raise InputError(
                f"model.head_dim={self.head_dim} is odd, and RoPE rotates pairs. "
                f"model.head_dim={self.head_dim + 1} would work."
            )
        is_yarn = self.rope_scaling and self.rope_scaling.type == "yarn"
        if not self.rope_width or (self.rope_width % 2 and is_yarn):
            raise InputError(
                f"model.rope_fraction={self.rope_fraction} of model.head_dim={self.head_dim} is {self.rope_width} "
                f"entries, and {'YaRN' if is_yarn else 'RoPE'} rotates pairs. model.rope_fraction=1 would work."
            )
        if self.experts:
            self._check_routing()
        return self

    @property
    def source_name(self) -> str | None:
        """The preset, folder or Hub name that gave the architecture."""
        return self.preset or self.init_from or self.like

    @property
    def defaults_to_bytes(self) -> bool:
        """Whether it is a new model for trying things out, which needs neither data nor a tokenizer named."""
        return not self.init_from and (self.vocab <= LARGEST_BYTE_VOCAB or self.preset == "small")

    @property
    def predictors(self) -> int:
        """The layers of multi-token prediction that run."""
        return self.mtp_layers if self.mtp_weight else 0

    @property
    def mup_width(self) -> float:
        """Its width over muP's base width."""
        return self.hidden / (self.mup_base_hidden or self.hidden)

    @property
    def counts_load_first(self) -> bool:
        """Whether a step first runs forward to count the experts' load, which each micro-batch's gradient needs."""
        return bool(self.experts) and self.balance_over == "batch"

    @property
    def without_predictors(self) -> Self:
        return self.model_copy(update={"mtp_layers": 0}) if self.mtp_layers else self

    @property
    def depth(self) -> int:
        """All layers that run."""
        return self.layers + self.predictors

    @property
    def rope_width(self) -> int:
        """How many entries of a head are rotated. If that is odd, so is one more, as in `transformers`."""
        return int(self.head_dim * self.rope_fraction)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Of each layer."""
        if not self.sliding_window:
            return (None,) * self.layers
        return tuple(None if layer in self.global_layers else self.sliding_window for layer in range(self.layers))

    def _check_routing(self) -> None:
        if self.experts % self.expert_groups or self.top_groups > self.expert_groups:
            raise InputError(
                f"model.expert_groups={self.expert_groups} must divide model.experts={self.experts} and be at least "
                f"model.top_groups={self.top_groups}. model.expert_groups=1 model.top_groups=1 would work."
            )
        reachable = self.experts // self.expert_groups * self.top_groups
        if self.top_k > reachable:
            raise InputError(
                f"model.top_k={self.top_k} exceeds the {reachable} experts a token can reach. "
                f"model.top_k={reachable} would work."
            )


def check_divides(model: ModelConfig, few: str, many: str) -> None:
    """For two keys, such as the heads that share and the heads that they share among."""
    if (count := getattr(model, many)) % (given := getattr(model, few)):
        works = max(n for n in range(1, min(count, given) + 1) if count % n == 0)
        raise InputError(f"model.{few}={given} does not divide model.{many}={count}. model.{few}={works} would work.")


def check_leaves_experts(model: ModelConfig, mlp_only_layers: tuple[int, ...]) -> None:
    if model.experts and set(range(model.layers)) <= set(mlp_only_layers):
        raise InputError("model.mlp_only_layers leaves no layer with experts. model.mlp_only_layers=[] would work.")


# Keys that mean nothing in a dense model.
EXPERT_KEYS = frozenset(
    {"top_k", "shared_experts", "router", "normalize_top_k", "router_scale", "expert_groups", "top_groups"}
    | {"balance_loss", "balance_over", "router_z_loss", "balance_bias_rate"}
)
# Keys that each give a whole architecture.
SOURCE_KEYS = ("preset", "init_from", "like")
# Keys that only say where a model comes from and goes to.
NAMING_KEYS = (*SOURCE_KEYS, "export_as")
# Keys that may differ from those of the model that the weights came from.
ADJUSTABLE_KEYS = frozenset(
    {*NAMING_KEYS, "init_std", "rope_base", "rope_scaling", "balance_loss", "router_z_loss"}
    | {"balance_bias_rate", "sliding_window", "global_layers", "local_rope_base", "mtp_weight"}
    | {"balance_over", "mup_base_hidden"}
)
