"""What a family is written with. `docs/models.md` walks through an example."""

from jaxtrain.kernels.linear_recurrences import delta_rule, state_space
from jaxtrain.model.decoder import Decoder, Embedding, Head, Layers
from jaxtrain.model.moe import MixtureOfExperts
from jaxtrain.model.operations import Operations
from jaxtrain.model.parts import MLP, Attention, RMSNorm
from jaxtrain.model.recurrent import Mamba2, ShortConvolution
from jaxtrain.model.rotary import Rotary
from jaxtrain.model.weights import Sizes, weight
from jaxtrain.tracing.saving import keep

__all__ = [
    "MLP",
    "Attention",
    "Decoder",
    "Embedding",
    "Head",
    "Layers",
    "Mamba2",
    "MixtureOfExperts",
    "Operations",
    "RMSNorm",
    "Rotary",
    "ShortConvolution",
    "Sizes",
    "delta_rule",
    "keep",
    "state_space",
    "weight",
]
