# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Builds a small random model that has every kind of layer of a large one, from its config alone."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from deepspeed.runtime.hf_internals import models, small_configs

from .batches import make_batch
from .oracle import FLOOR, LEARNING_RATE, TOLERANCE, plain_step, relative_errors, whole_weights

_MAX_PARAMETERS = 60_000_000


class CannotBuild(Exception):
    """Plain PyTorch cannot train a small model of this kind, so there is nothing to compare with."""


@dataclass(frozen=True)
class ModelLoader:
    """Makes models in the same way in every process."""
    auto_class: str
    trust_remote_code: bool = False
    # The text part of some models saves a config that no auto class knows.
    model_class: type[PreTrainedModel] | None = None

    @classmethod
    def of(cls, config: PretrainedConfig, trust_remote_code: bool) -> "ModelLoader":
        """The loader for this kind of config. Raises CannotBuild if it is no language model's."""
        has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
        if has_own_code:
            return cls("AutoModelForCausalLM", trust_remote_code)
        named = " ".join(getattr(config, "architectures", None) or ())
        if "ForSequenceClassification" in named and type(
                config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            return cls("AutoModelForSequenceClassification")
        if "ForConditionalGeneration" in named and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return cls("AutoModelForImageTextToText")
        if type(config) in (classes := transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
            found = classes[type(config)]
            return cls("AutoModelForCausalLM", model_class=None if found.config_class in classes else found)
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return cls("AutoModelForImageTextToText", trust_remote_code)
        raise CannotBuild(f"transformers has no causal language model of the type {config.model_type!r}.")

    def new(self, config: PretrainedConfig, device: str, **options: str) -> PreTrainedModel:
        """A model with fresh weights on `device`. `options` go to from_config."""
        with torch.device(device):
            return getattr(transformers, self.auto_class).from_config(copy.deepcopy(config),
                                                                      trust_remote_code=self.trust_remote_code,
                                                                      **options)

    def load(self, folder: Path, attention: str | None = None, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """The model saved in `folder`, without dropout. Collective inside zero.Init."""
        source = self.model_class or getattr(transformers, self.auto_class)
        model = source.from_pretrained(folder,
                                       trust_remote_code=self.trust_remote_code,
                                       attn_implementation=attention,
                                       **small_configs.in_dtype(dtype))
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        return model


def write_small_model(config: PretrainedConfig,
                      loader: ModelLoader,
                      folder: Path,
                      seed: int,
                      try_out: Callable[[PreTrainedModel], object],
                      head_dim: int = 8) -> PreTrainedModel:
    """Save to `folder` the most faithful small model on which `try_out` does not raise, and return it.

    Raises:
        CannotBuild: there is no such model.
    """
    errors = []
    for values in small_configs.narrowed(config, head_dim):
        try:
            torch.manual_seed(seed)
            model = loader.new(_fewest_layers(type(config), values, loader), "cpu").float()
            _randomize(model)
            _reduce_sensitivity(model)
            model.save_pretrained(folder)
            if any(relative_errors(*(whole_weights(loader.load(folder)) for _ in range(2))).values()):
                raise CannotBuild("transformers does not load the weights that it has saved for it.")
            try_out(loader.load(folder))
            # A forward may leave state behind, which the ranks' models lack.
            return loader.load(folder)
        except Exception as error:
            errors.append(error)
    raise CannotBuild(
        f"Plain PyTorch fails on a small {config.model_type} model. {describe_error(errors[0])}") from errors[0]


def round_small_model(loader: ModelLoader, folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    """Round the saved weights to values that `dtype` can hold. They stay fp32."""
    model = loader.load(folder)
    for param in model.parameters():
        param.data = param.data.to(dtype, copy=True).float()
    model.save_pretrained(folder)
    return loader.load(folder)


def describe_error(error: BaseException) -> str:
    """The error's type and message on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _fewest_layers(config_class: type, values: dict, loader: ModelLoader) -> PretrainedConfig:
    if loader.auto_class.endswith("Classification") and (text := values.get("text_config")
                                                         or values).get("pad_token_id") is None:
        text["pad_token_id"] = 0
    wanted = _layer_kinds(loader.new(config_class(**copy.deepcopy(values)), "meta"))
    depth = small_configs.depth_of(values)
    for count in range(min(depth, 2), depth + 1):
        try:
            config = config_class(**copy.deepcopy(small_configs.first_layers(values, count)))
            model = loader.new(config, "meta")
        except Exception:
            # Some patterns of layers need a longer stretch.
            if count == depth:
                raise
            continue
        if _layer_kinds(model) >= wanted:
            break
    if (size := model.num_parameters()) > _MAX_PARAMETERS:
        raise CannotBuild(f"It still has {size:,} parameters.")
    return config


def _layer_kinds(model: PreTrainedModel) -> set:
    """Each kind of layer, by its modules and their switches."""
    backbone = models.path_to_backbone(model)[-1]
    stacks = [module for module in backbone.modules() if isinstance(module, nn.ModuleList)]
    types = getattr(backbone.config, "layer_types", None) or ()
    kinds = set()
    for index, layer in enumerate(max(stacks, key=lambda stack: len(list(stack.modules())), default=())):
        parts = frozenset(
            (re.sub(r"\d+", "", name), type(module).__name__, key, bool(value))
            for name, module in layer.named_modules() for key, value in vars(module).items()
            if isinstance(value, bool) or key.endswith(("window", "rope")) and not torch.is_tensor(value))
        kinds.add((parts, types[index] if index < len(types) else None))
    return kinds


@torch.no_grad()
def _randomize(model: PreTrainedModel) -> None:
    """The usual narrow init hides wrong attention, and weights that start at zero hide whole layers."""
    spread = model.get_input_embeddings().weight.shape[1]**-0.5
    for param in model.parameters():
        if param.ndim > 1:
            param.normal_(0, min(spread, 1.5 * param.shape[-1]**-0.5))
        else:
            param.add_(0.1 * torch.randn_like(param) * torch.where(param == 0, 1, param))


def _reduce_sensitivity(model: PreTrainedModel) -> None:
    """Lower the norms' weights while the model magnifies rounding so much that it would look like a fault."""
    batch = make_batch("plain", model, seed=0, extra=0)
    model.eval()
    for _ in range(3):
        nudged = copy.deepcopy(model)
        for param in nudged.parameters():
            param.data *= 1 + 1e-7 * torch.randn_like(param)
        updates = [plain_step(twin, [batch], lr=LEARNING_RATE).update for twin in (nudged, copy.deepcopy(model))]
        if max(relative_errors(*updates, floor=FLOOR).values()) < TOLERANCE / 5:
            return
        for param in model.parameters():
            if param.ndim == 1:
                param.data /= 2
