"""A folder saved by PEFT: for each adapted module, a [rank, input] and an [output, rank] tensor.

The routed experts of a layer may share one pair, with a rank of experts × rank. Expert e then has the e-th run of A's
rows, and every column of B whose number leaves the remainder e.
"""

import functools
import math
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.errors import InputError, naming
from jaxtrain.files.paths import real_path
from jaxtrain.files.reading.json_file import read_json
from jaxtrain.huggingface.configs.values import shown
from jaxtrain.huggingface.hub.model_files import open_tensors
from jaxtrain.huggingface.peft.adapter_config import BASE, CONFIG_FILE, WEIGHTS_FILE, is_targeted, variants_in
from jaxtrain.huggingface.peft.tables import EMBEDDING, HEAD, TABLE_TENSOR, saved_tables
from jaxtrain.settings.number_ranges import Ranges, joined, ranges_of

PREFIX = "base_model.model."
_TENSOR = re.compile(r"base_model\.model\.((?:model\.|language_model\.)*)(.+?\.\d+\..+)\.lora_[AB]\.weight")
_OF_IMAGES = re.compile(r"\.(vision_tower|multi_modal_projector|visual|vision_model|audio_tower)\.")
# PEFT names the experts' adapters after their module. With two, the first is wrapped by the second.
_GATED, _UNGATED, _OUTER = ".experts.gate_up_proj", ".experts.up_proj", ".experts.down_proj"
_WRAPPED = ".experts.base_layer"
# In the metadata of an export: the name of its base model, a space, and the fingerprint of that model's weights.
BASE_MARK = "jaxtrain_base"
MERGE_ADVICE = "Merge it with PEFT's merge_and_unload, and give the result as model.init_from."


def tensor_name(module: str, side: str, modules: Collection[str]) -> str:
    """`side` is A or B, and `modules` are all that have an adapter."""
    if module.endswith((_GATED, _UNGATED, _OUTER)):
        layer = module.rpartition(".experts.")[0]
        module = layer + (_WRAPPED if not module.endswith(_OUTER) and layer + _OUTER in modules else ".experts")
    return f"{PREFIX}{module}.lora_{side}.weight"


class _Adapter(NamedTuple):
    tensors: str
    """How the names of its two start."""
    rank: int
    scale: float


class SavedLora:
    def __init__(self, folder: str) -> None:
        self.path = real_path(folder)
        if missing := [name for name in (CONFIG_FILE, WEIGHTS_FILE) if not (self.path / name).is_file()]:
            raise InputError(
                f"the adapter {folder} has no {missing[0]}. Give a folder that PEFT's save_pretrained wrote, with "
                "safetensors: pickled weights are never read."
            )
        self._config = read_json(self.path / CONFIG_FILE)
        self._file = open_tensors(self.path / WEIGHTS_FILE)
        names = [name for name in self._file.keys() if not _OF_IMAGES.search(name)]  # noqa: SIM118 (not a dict)
        matrices = [name for name in names if not TABLE_TENSOR.fullmatch(name)]
        self._refuse_other_methods(matrices)
        with naming(self.path / CONFIG_FILE):
            self.tables = saved_tables(self._config, names)
        self.base, self.revision = str(self._config.get(BASE) or ""), self._config.get("revision")
        name, _, fingerprint = (self._file.metadata() or {}).get(BASE_MARK, "").rpartition(" ")
        self.base_fingerprint = fingerprint if name == self.base else None
        self.adapters = dict(map(self._adapter, matrices))
        """By the module's name within the text model, such as `layers.0.mlp.up_proj`."""
        self.notices: list[str] = []
        if left_out := len(self._file.keys()) - len(names):
            self.notices.append(f"Left out of {self.path}: {left_out:,} tensors that adapt the parts for images.")
        if dropout := self._config.get("lora_dropout"):
            self.notices.append(f"{self.path} has lora_dropout={shown(dropout)}. This run has no dropout.")

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The keys of the `lora` section. Its one rank is the most that any of our matrices needs."""
        rank, scale = self._rank_and_scale("")
        # A module that fuses several matrices may give each a part of its rank, and zeros elsewhere.
        wider = [module for module, adapter in self.adapters.items() if adapter.rank > rank]
        rank = max([rank, *(int(np.count_nonzero(self.read(module)[1], axis=1).max()) for module in wider)])
        within_layers = {re.split(r"\.\d+\.", module, maxsplit=1)[1] for module in self.adapters}
        targets = {re.sub(r"\.experts\.\d+\.", ".experts.*.", module) for module in within_layers}
        return {"rank": rank, "alpha": scale * rank, "targets": sorted(targets), "init_from": str(self.path)}

    @property
    def tokens(self) -> Ranges:
        """Those whose rows it has trained, in either table."""
        whole = [(0, self.shape(it.whole)[0] - 1) for it in self.tables.values() if it.whole and it.is_trained]
        return joined([*whole, *ranges_of(token for table in self.tables.values() for token in table.ids)])

    @property
    def vocab(self) -> int:
        """The fewest rows that the model's tables must have."""
        sizes = [self.shape(table.whole)[0] for table in self.tables.values() if table.whole]
        return max([0, *sizes, *(last + 1 for _, last in self.tokens)])

    def unties_tables(self) -> bool:
        """Whether it makes the embedding and the head differ, in a model that ties them."""
        embedding, head = self.tables[EMBEDDING], self.tables[HEAD]
        if embedding.is_trained or head.is_trained:
            if not (embedding.whole and head.whole):
                return True
            return not np.array_equal(self.matrix(embedding.whole), self.matrix(head.whole))
        return head.ids not in ([], embedding.ids)

    def shape(self, tensor: str) -> tuple[int, ...]:
        return tuple(self._file.get_slice(tensor).get_shape()) or (0,)

    def check_shape(self, module: str, expected: tuple[int, int, int]) -> None:
        a, b = self.read(module)
        if (found := (*a.shape[:2], b.shape[2])) != expected:
            raise InputError(
                f"the adapter {self.path} is for another model: the experts, inputs and outputs of its {module} "
                f"number {found}, not {expected}."
            )

    def read(self, module: str) -> tuple[np.ndarray, np.ndarray]:
        """[experts, input, rank] and [experts, rank, output] in fp32. A dense module counts as one expert."""
        tensors, rank, _ = self.adapters[module]
        a, b = (self.matrix(f"{tensors}.lora_{side}.weight") for side in "AB")
        if (
            len(a) != b.shape[1]
            or len(a) % rank
            or (len(a) != rank and not module.endswith((_GATED, _UNGATED, _OUTER)))
        ):
            raise InputError(
                f"{self.path}: {CONFIG_FILE} gives {module} the rank {rank}, but its tensors have the shapes "
                f"{a.shape} and {b.shape}. Use the two files that were saved together."
            )
        return a.reshape(-1, rank, a.shape[1]).transpose(0, 2, 1), b.reshape(len(b), rank, -1).transpose(2, 1, 0)

    def matrix(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        import ml_dtypes  # noqa: F401  (It teaches NumPy the bf16 in which most adapters are saved.)

        tensor = self._file.get_slice(name)
        if tensor.get_dtype() in ("F64", "F32", "F16", "BF16") and len(shape := self.shape(name)) == 2 and all(shape):
            values = tensor[rows].astype(np.float32)
            if np.isfinite(values).all():
                return values
        raise InputError(f"{self.path / WEIGHTS_FILE}: {name} is no matrix of finite floats. Use an earlier save.")

    def _adapter(self, tensor: str) -> tuple[str, _Adapter]:
        prefix, module = _TENSOR.findall(tensor)[0]
        tensors = PREFIX + prefix + module
        if not (
            ".experts" in module or is_targeted(self._config, prefix + module) or self._config.get("target_parameters")
        ):
            raise InputError(
                f"{self.path}: {CONFIG_FILE} does not target {module}, so PEFT would pass over its saved adapter. "
                "Use the two files that were saved together."
            )
        parameters = str(self._config.get("target_parameters"))
        inner = _UNGATED if re.search(r"\bup_proj", parameters) and "gate_up_proj" not in parameters else _GATED
        if module.endswith(".experts"):
            module = module.removesuffix(".experts") + (_OUTER if "down_proj" in parameters else inner)
        module = module.replace(_WRAPPED, inner)
        return module, _Adapter(tensors, *self._rank_and_scale(prefix + module))

    def _rank_and_scale(self, module: str) -> tuple[int, float]:
        rank, alpha = self._number("r", "rank_pattern", module), self._number("lora_alpha", "alpha_pattern", module)
        if rank % 1:
            raise InputError(f"{self.path / CONFIG_FILE}: the rank {rank} is no whole number.")
        return int(rank), alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _number(self, key: str, exceptions: str, module: str) -> float:
        """The first exception that matches the end of the module's name, as in PEFT. Or else the key's value."""
        value, patterns = self._config.get(key), self._config.get(exceptions) or {}
        try:
            for pattern, own in patterns.items():
                if module and re.match(rf"(.*\.)?({pattern})$", module):
                    key, value = f"{exceptions} of {pattern}", own
                    break
        except (AttributeError, re.error):
            raise InputError(f"{self.path / CONFIG_FILE}: {exceptions} must map patterns to numbers.") from None
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e9:
            raise InputError(f"{self.path / CONFIG_FILE}: {key} is {shown(value)}. It must be a number above 0.")
        return value

    def _refuse_other_methods(self, tensors: list[str]) -> None:
        causes = variants_in(self._config) + [it for it in tensors if not _TENSOR.fullmatch(it)]
        partners = {re.sub(r"\.lora_[AB]\.", f".lora_{side}.", name) for name in tensors for side in "AB"}
        causes += [f"no {name}" for name in sorted(partners - set(tensors))] + ["no adapter"] * (not tensors)
        if causes:
            raise InputError(
                f"the adapter {self.path} is not a plain LoRA of the layers' matrices: it has {causes[0]}. "
                + MERGE_ADVICE
            )
