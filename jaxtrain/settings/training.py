"""The `train`, `optimizer` and `parallel` sections."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from jaxtrain.errors import InputError
from jaxtrain.settings.data import Source, read_measured_sources
from jaxtrain.settings.patterns import as_factors, as_patterns
from jaxtrain.settings.section import Count, Length, NonNegative, Positive, Section, Size

DEFAULT_STEPS = 150
NOISE_SCALE_EVERY = 1000
LENGTH_KEYS = ("steps", "tokens", "epochs")


class TrainConfig(Section):
    """The length of the run, its batches and its arithmetic."""

    steps: Size | None = None
    """Optimizer steps. Give one of `steps`, `tokens` and `epochs`; with none, 150 steps."""
    tokens: Size | None = None
    """Train until the batches have held this many token positions."""
    epochs: Annotated[Positive, Field(le=10**9)] | None = None
    """Passes over the training data."""
    global_batch: Length = 32
    """Sequences a step."""
    micro_batch: Length | None = None
    """Sequences per data-parallel rank per pass. By default, as many as make 4,096 tokens a device."""
    pad_batch: bool = False
    """Fill up a batch that the mesh does not divide with empty rows. They take time, and change no result."""
    precision: Literal["fp32", "bf16", "fp16", "fp8"] = "fp32"
    """Of activations and matmuls; for an imported model on GPUs, `bf16` by default. Master weights and gradient sums
    are always fp32."""
    fp8_scaling: Literal["tensor", "delayed", "tile", "mx"] = "tensor"
    """With `fp8`: one scale per tensor, from its values or from earlier steps'; DeepSeek-V3's 1×128 and 128×128 tiles;
    or MXFP8's blocks of 32, which Blackwell GPUs multiply."""
    recompute: Literal["none", "selective", "widening", "experts", "full"] = "none"
    """What backward computes again, each adding to the one before: nothing; the norms and activations between matmuls;
    the projections that are wider than their input; the routed experts, with their exchange; whole layers."""
    recompute_layers: Size | None = None
    """Recompute only this many layers of each pipeline stage in full. The others follow `recompute`, or recompute
    nothing if that is `full`."""
    offload: Literal["none", "activations", "optimizer", "both"] = "none"
    """What waits in the host's memory: the saved activations that are no wider than the model, or the optimizer's
    state."""
    unroll: bool | None = None
    """Compile the layers one by one, not as a loop, where there is no pipeline. On GPUs that takes longer and runs
    faster, so by default a long run there times both ways."""
    attention: Literal["auto", "blockwise", "cudnn", "pallas", "tokamax"] = "auto"
    """The attention kernel. `auto` takes the fastest that passes its check on this device."""
    recurrence: Literal["auto", "chunks", "pallas"] = "auto"
    """What runs the delta rule and Mamba-2's scan, chosen likewise: plain matmuls over chunks, or a fused kernel."""
    grouped_matmul: Literal["auto", "loop", "mosaic", "mosaic_fp8", "tokamax", "cudnn"] = "auto"
    """The kernel that multiplies the experts' rows, chosen likewise. `mosaic_fp8` rounds more, so it must be named."""
    scaled_matmul: Literal["auto", "bf16", "cudnn"] = "auto"
    """What multiplies under `fp8_scaling=mx`, chosen likewise: bf16 matmuls of the rounded values, or cuDNN's MXFP8."""
    deterministic: bool = False
    """On GPUs, use only kernels that repeat bit for bit, so that a resumed run does too. A CPU always does."""
    z_loss: NonNegative = 0.0
    """Adds this times the squared log-partition to each token's loss, which keeps the logits from drifting."""
    freeze: tuple[str, ...] = ()
    """Patterns of the weights that do not train, such as `embed,attention` or `*_norm`."""
    objective: str = "next_token"
    """What the run minimises: `next_token`, `dpo`, `apo_unpaired`, `distill`, `grpo` or [your own](objectives.md)."""
    dpo_beta: Positive = 0.1
    """With `dpo` and `apo_unpaired`: the larger it is, the closer the model stays to the reference."""
    dpo_loss: Literal["sigmoid", "ipo", "apo_zero"] = "sigmoid"
    """With `dpo`: the loss of a pair, as TRL defines it."""
    seed: Annotated[Count, Field(le=2**32 - 1)] = 0
    """Decides the initial weights and the order of the data."""
    log_every: Size = 1
    """Steps between rows of `metrics.jsonl`."""
    eval_every: Count = 0
    """Steps between evaluations on held-out data and `tasks`; with 0, only after the last step."""
    tasks: tuple[Source, ...] = ()
    """Files of [multiple-choice or exact-answer questions](studies.md#tasks): a path, a list, or `{name: path}`."""
    noise_scale_every: Count = NOISE_SCALE_EVERY
    """Steps between measurements of the [gradient's noise scale](studies.md#the-noise-scale); with 0, none."""
    profile_steps: tuple[Size, Size] | None = None
    """The first and last step of a profiler trace, as `10-12` or `[10, 12]`."""
    max_skipped_steps: Size = 20
    """Stop after this many steps in a row with a non-finite gradient."""
    spike_guard: Annotated[Positive, Field(gt=1)] | None = None
    """Skip an update whose gradient norm is over this many times the median of the last 32 steps, such as 5."""
    peak_tflops: Positive | None = None
    """A device's peak, for MFU and HFU. Known GPUs need none."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project too (needs the `wandb` extra)."""

    _read_freeze = field_validator("freeze", mode="before")(as_patterns)

    @field_validator("tasks", mode="before")
    @classmethod
    def _read_tasks(cls, value: Any) -> Any:
        sources = read_measured_sources("train.tasks", value or None) or ()
        return (Source(name=Path(sources).stem, path=sources),) if isinstance(sources, str) else sources

    def offloads(self, what: Literal["activations", "optimizer"]) -> bool:
        return self.offload in (what, "both")

    @property
    def recomputation(self) -> str:
        """As it is shown, such as `selective` or `4 layers`."""
        if not self.recompute_layers:
            return self.recompute
        others = "" if self.recompute in ("none", "full") else f" + {self.recompute}"
        return f"{self.recompute_layers} layer{'s' * (self.recompute_layers > 1)}{others}"

    @field_validator("profile_steps", mode="before")
    @classmethod
    def _read_range(cls, value: Any) -> Any:
        if isinstance(value, str | int):
            ends = re.split(r"\s*(?:[-:,]|\.\.)\s*", str(value).strip())
            return ends * 2 if len(ends) == 1 else ends
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [f"train.{key}" for key in LENGTH_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} each set the length of the run. Give only one.")
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            last, first = self.profile_steps
            raise InputError(f"train.profile_steps ends before it starts. {first}-{last} would work.")
        if self.scaled_matmul != "auto" and self.fp8_scaling != "mx":
            raise InputError("train.scaled_matmul has no effect without train.fp8_scaling=mx.")
        if self.fp8_scaling != "tensor" and self.precision != "fp8":
            raise InputError("train.fp8_scaling has no effect without train.precision=fp8.")
        return self


class OptimizerConfig(Section):
    """The update rule and its learning rate."""

    name: Literal["adamw", "muon"] = "adamw"
    """`muon` updates the layers' matrices with Muon, scaled to AdamW's step size, and the rest with AdamW."""
    lr: NonNegative = 3e-4
    """Peak learning rate."""
    schedule: Literal["constant", "cosine", "wsd"] = "cosine"
    """After warm-up: stay, fall along a cosine, or stay and then fall linearly at the end."""
    warmup_steps: Count | None = None
    """Steps of linear warm-up. By default a tenth of the run, up to 2,000."""
    decay_steps: Size | None = None
    """Length of the fall. By default all steps after warm-up (`cosine`) or the last fifth of the run (`wsd`)."""
    final_lr: NonNegative | None = None
    """Learning rate at the end of the fall. By default a tenth of `lr`."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay; norm scales and biases get none."""
    no_decay: tuple[str, ...] = ()
    """Patterns of further weights that get none, such as `embed,head`."""
    lr_scales: tuple[tuple[str, NonNegative], ...] = ()
    """Factors of the learning rate by pattern, as `{embed: 10, attention.q: 0.5}`. Those that overlap multiply."""
    b1: Annotated[NonNegative, Field(lt=1)] = 0.9
    """Adam's first-moment decay."""
    b2: Annotated[NonNegative, Field(lt=1)] = 0.95
    """Adam's second-moment decay."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    moments: Literal["fp32", "bf16"] = "fp32"
    """The precision in which the moments are stored. `bf16` frees a third of the state, and rounds without bias."""
    clip_norm: NonNegative | None = 1.0
    """Largest global gradient norm; 0 or null turns clipping off."""
    ema: Annotated[NonNegative, Field(lt=1)] | None = None
    """The decay of a running average of the weights, such as 0.999, which `convert --ema` exports."""

    _read_no_decay = field_validator("no_decay", mode="before")(as_patterns)

    _read_lr_scales = field_validator("lr_scales", mode="before")(as_factors)

    @field_serializer("lr_scales")
    def _write_lr_scales(self, scales: Any) -> Any:
        return dict(scales)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.schedule == "constant" and (self.decay_steps is not None or self.final_lr is not None):
            raise InputError(
                "optimizer.decay_steps and optimizer.final_lr have no effect with optimizer.schedule=constant. "
                "Set them to null, or use cosine or wsd."
            )
        return self


class ParallelConfig(Section):
    """How the mesh's axes are used. No key here changes the result."""

    zero: Annotated[Count, Field(le=3)] = 1
    """ZeRO stage: 1 shards master weights and optimizer state, 2 also gradients, 3 also the working weights."""
    zero_group: Size | None = None
    """Shard within groups of this many `dp` ranks and replicate across them (HSDP). By default all of `dp`."""
    schedule: str = "1f1b"
    """Pipeline schedule: `afab`, `1f1b`, `interleaved`, `breadth_first`, `zero_bubble` or `dualpipe_v`."""
    chunks: Annotated[Size, Field(le=1024)] | None = None
    """Groups of layers per pipeline stage. By default 2 for the schedules that interleave, otherwise 1."""
    tables: Literal["split", "first", "ends"] = "split"
    """Which pipeline stages compute with the embedding and the head: all, each with a share of the vocabulary; the
    first with the whole embedding; or also the last with the whole head, and with fewer layers to make up for it."""
    context: Literal["ring", "all_gather", "ulysses"] = "ring"
    """How attention crosses `cp` ranks."""
    exchange: Literal["auto", "ragged", "blocks", "two_level"] = "auto"
    """How tokens reach their experts: only the rows in use; in an all-to-all of fixed size; or in one across the nodes
    and then one inside each. On GPUs, `auto` times those that can serve."""
    tp_overlap: bool | Literal["unsplit"] = False
    """Pair the collectives of `tp` and `ep` with matmuls, and run a micro-batch as two halves, so that one computes
    while the other travels; `unsplit` only pairs them. Left unset, a run on GPUs times all three ways."""
