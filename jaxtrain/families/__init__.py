"""The models that jaxtrain can build. Each other file here is one family; `docs/models.md` says how to add one."""

from jaxtrain.families.registry import Family, preset, register
from jaxtrain.huggingface.configs.model_types import ModelType
from jaxtrain.huggingface.configs.spelling import InputFirst, Reshaped, SideBySide
from jaxtrain.settings.model import ModelConfig

__all__ = ["Family", "InputFirst", "ModelConfig", "ModelType", "Reshaped", "SideBySide", "preset", "register"]
