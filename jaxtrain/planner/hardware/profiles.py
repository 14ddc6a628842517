"""Cluster profiles: what the hardware can do, and how much of it a training step reaches."""

import functools
import re
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_serializer

from jaxtrain.errors import InputError, suggest
from jaxtrain.files.paths import expand_home
from jaxtrain.files.reading.yaml_file import dump_yaml, parse_yaml, read_yaml
from jaxtrain.files.writing import profile_file
from jaxtrain.planner.hardware.kernel_rates import H100_MEMORY_GBPS, H100_TFLOPS, KernelRates
from jaxtrain.settings.messages import describe
from jaxtrain.settings.section import NonNegative, Positive, Section, Size

GIB = 2**30
VERSION = 3
# The share of XLA's pool that a step leaves free. In a pool that is fuller, a gap between buffers can keep one GPU
# from starting a step, and the others then wait for it in a collective.
HEADROOM = 0.03
Share = Annotated[Positive, Field(le=1)]

_FOLDER = resources.files("jaxtrain.planner.hardware") / "clusters"
CLUSTERS = tuple(sorted(file.name.removesuffix(".yaml") for file in _FOLDER.iterdir() if file.name.endswith(".yaml")))


class Gpu(Section):
    """One device."""

    memory_gib: Positive
    """Memory that the driver reports."""
    usable_memory: Share = 0.92
    """The share of it that XLA takes for the step; NCCL's buffers and the CUDA context need the rest."""
    memory_gbps: Positive
    """Memory bandwidth."""
    tflops: dict[Literal["fp32", "bf16", "fp16", "fp8"], Positive] = Field(min_length=1)
    """Dense matmul peak by `train.precision`."""
    compute_capability: Positive | None = None
    """Decides which kernels apply. By default an H100's if it has FP8, and otherwise an A100's."""
    host_memory_gib: Positive = 128
    """Its share of the host's memory, for `train.offload`."""


class Network(Section):
    """Bandwidths are per GPU and per direction: the bus bandwidth that a large collective reaches."""

    node_gbps: Positive
    """Inside a node."""
    cross_gbps: Positive
    """Between nodes."""
    node_latency_us: NonNegative = 3.0
    """Per hop of a collective that stays in a node."""
    cross_latency_us: NonNegative = 15.0
    """Per hop of a collective that crosses nodes."""
    stall_us: NonNegative = 0.0
    """A further wait per rank in every collective of a job on several nodes: a congested network."""


class Efficiency(Section):
    """The share of each peak that kernels reach."""

    matmul: Share = 0.7
    """Of `gpu.tflops`, in large matmuls."""
    attention: Share = 0.45
    """Of `gpu.tflops`, in causal attention."""
    memory: Share = 0.75
    """Of `gpu.memory_gbps`."""
    overlap: Annotated[NonNegative, Field(le=1)] = 0.8
    """The share of the compute's time that communication can overlap with."""


class Nanotron(Section):
    """How nanotron uses the hardware. Nothing here enters a prediction for jaxtrain."""

    layer_launch_ms: Positive = 1.8
    """The host's time to launch one layer's forward and backward."""
    tp_launch_ms: Positive = 2.5
    """The host's further time for a layer's tensor-parallel collectives."""
    layer_traffic: Positive = 400.0
    """Bytes that a layer's unfused kernels move, per token and unit of width."""
    loss_traffic: Positive = 50.0
    """Bytes that the loss moves per logit."""
    optimizer_traffic: Positive = 200.0
    """Bytes that clipping and the update move per parameter."""
    bubble: Positive = 0.8
    """The share of 1F1B's textbook bubble that shows."""
    exposed_all_reduce: Positive = 0.7
    """The share of ZeRO-0's all-reduce that backward does not hide."""
    bucket_stalls: Positive = 0.4
    """ZeRO-0's gradient buckets per weight, each of which stalls on a congested network."""
    broadcast_us: Positive = 7.0
    """ZeRO-1's time per weight and rank to hand out updated shards."""
    rank_sync_us: Positive = 100.0
    """The step's time per GPU of the job in barriers and logging."""
    activation_bytes: Positive = 28.0
    """Saved per layer, token and unit of width, beside the MLP's three activations."""
    logit_bytes: Positive = 11.0
    """Held per logit."""
    bucket_bytes: Positive = 1.0
    """ZeRO-0's gradient buckets, per parameter."""
    gathered_bytes: Positive = 3.7
    """Gathered sequences that the allocator keeps cached, per layer, token and unit of width."""
    workspace_gib: Positive = 0.3
    """Held whatever the layout."""
    usable_memory: Share = 0.9
    """The share of memory beyond which a run is out of memory."""
    cache_limit: Share = 0.82
    """The share of memory that the allocator ends up holding in a run that presses against the limit."""
    flush_s: Positive = 3.0
    """Time per micro-batch spent freeing the cache, times the root of the share of memory by which it overflows."""


class Cluster(Section):
    """A cluster profile, as stored in YAML."""

    version: Literal[3] = 3
    name: str
    source: str = ""
    """Where the figures come from."""
    gpus_per_node: Size = 8
    gpu: Gpu
    network: Network
    network_states: dict[str, Network] = Field(default_factory=dict)
    """After calibration on runs with a `network` column: the network for each of its values."""
    efficiency: Efficiency = Efficiency()
    kernels: KernelRates = KernelRates()
    """Only the rates that were measured or given. `kernel_rates` has them all."""
    memory_scale: Positive = 1.0
    """Measured over predicted peak memory of jaxtrain's runs."""
    nanotron: Nanotron | None = None
    """Present in a profile that was fitted to nanotron's runs."""

    @field_serializer("kernels")
    def _given_rates(self, kernels: KernelRates) -> dict[str, Any]:
        return kernels.given()

    @property
    def kernel_rates(self) -> KernelRates:
        """A rate that is not given is an H100's, scaled by this GPU's peaks and by the efficiencies and latencies."""
        return _kernel_rates(
            self.kernels,
            frozenset(self.kernels.model_fields_set),
            (self.gpu.tflops.get("bf16") or max(self.gpu.tflops.values()), self.gpu.memory_gbps),
            self.efficiency,
            self.network,
        )

    @property
    def pool_bytes(self) -> float:
        """What XLA takes of a GPU's memory."""
        return self.gpu.memory_gib * self.gpu.usable_memory * GIB

    @property
    def usable_bytes(self) -> float:
        """How much of that pool a step may fill."""
        return (1 - HEADROOM) * self.pool_bytes

    @property
    def capability(self) -> float:
        return self.gpu.compute_capability or (9.0 if "fp8" in self.gpu.tflops else 8.0)

    def peak_flops(self, precision: str) -> float | None:
        """One device's FLOP/s, or None if it has no such arithmetic."""
        tflops = next((peak for name, peak in self.gpu.tflops.items() if name == precision), None)
        return tflops and tflops * 1e12

    def replace(self, **changes: Any) -> "Cluster":
        """A copy with some keys changed: `cluster.replace(gpus_per_node=4, network={"cross_gbps": 12})`."""
        return _validate(_merge(self.model_dump(), changes), self.name)


@functools.lru_cache(maxsize=64)
def _kernel_rates(
    kernels: KernelRates, given: frozenset[str], peaks: tuple[float, float], efficiency: Efficiency, network: Network
) -> KernelRates:
    arithmetic, bandwidth, usual = peaks[0] / H100_TFLOPS, peaks[1] / H100_MEMORY_GBPS, Efficiency()
    factors = {
        "efficiency.matmul": arithmetic * (efficiency.matmul / usual.matmul),
        "efficiency.attention": arithmetic * (efficiency.attention / usual.attention),
        "efficiency.memory": bandwidth * (efficiency.memory / usual.memory),
    }
    for key in "node_latency_us", "cross_latency_us":
        factors[f"network.{key}"] = getattr(network, key) / Network.model_fields[key].default
    return kernels.model_copy(update={key: rate for key, rate in kernels.scaled(factors).items() if key not in given})


def load_cluster(name_or_file: str | Path | Cluster) -> Cluster:
    """A built-in profile, or a YAML file. A file with `base: h100` need only give what differs from that one."""
    if isinstance(name_or_file, Cluster):
        return name_or_file
    source = str(name_or_file)
    if source.lower() in CLUSTERS:
        return _validate(_built_in(source.lower()), source)
    if re.fullmatch(r"[\w-]*", source) and not Path(source).is_file():
        raise InputError(f"cluster {source!r} is neither built in nor a file. {suggest(source, CLUSTERS)}")
    settings = read_yaml(source)
    settings["name"] = str(settings.get("name") or Path(source).stem)
    if str(settings.get("version", VERSION)).removesuffix(".0") not in ("1", "2", "3"):
        raise InputError(
            f"{source}: version {settings['version']}, but this release reads cluster profiles of versions 1 to 3."
        )
    if (base := settings.pop("base", None)) is not None:
        if str(base).lower() not in CLUSTERS:
            raise InputError(f"{source}: base={base} is not a built-in cluster. {suggest(str(base), CLUSTERS)}")
        settings = _merge(_built_in(str(base).lower()) | {"source": f"Based on {base}."}, settings)
    return _validate(settings | {"version": VERSION}, source)  # Later versions only added keys.


def save_cluster(cluster: Cluster, path: str | Path) -> None:
    settings = {key: value for key, value in cluster.model_dump(mode="json").items() if value not in (None, {})}
    profile_file.write(expand_home(path), dump_yaml(settings))


def cluster_for_device(device_kind: str) -> Cluster | None:
    """The data-sheet profile for JAX's `device_kind`, or None if there is none."""
    words = set(re.split(r"[\s_-]+", device_kind.lower()))
    if "mig" in words:
        return None
    if "a100" in words:
        gpu = {"memory_gib": 39.4, "memory_gbps": 1555} if "40gb" in words else {}
        network = {"node_gbps": 25} if "pcie" in words else {}
        return load_cluster("a100").replace(gpu=gpu, network=network)
    # From Hopper on, the PCIe and NVL cards have lower peaks than the SXM modules that the profiles describe.
    # The GH200 with 144 GB has other memory.
    names = [] if words & {"pcie", "nvl", "144g"} else sorted(words & set(CLUSTERS))
    return load_cluster(names[0]) if names else None


def _built_in(name: str) -> dict[str, Any]:
    return parse_yaml((_FOLDER / f"{name}.yaml").read_text(encoding="utf-8"), name)


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {
        key: _merge(base[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | changes | nested


def _validate(settings: dict[str, Any], source: str) -> Cluster:
    try:
        return Cluster.model_validate(settings)
    except ValidationError as error:
        missing = any(problem["type"] == "missing" for problem in error.errors())
        hint = " With `base: h100`, keys that are left out come from that profile." if missing else ""
        raise InputError(f"{source}: {describe(error, Cluster)}{hint}") from None
