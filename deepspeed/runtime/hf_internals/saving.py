# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What transformers' save_pretrained does besides writing the weights."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from deepspeed.utils.patching import Patch

from . import peft_models, quantizers
from .names import MODELING, first_missing, is_pretrained_model, is_version_4, missing_name_error, warn_fallback
from .ties import tied_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.core_model_loading import WeightConverter

_CORE = "transformers.core_model_loading"
_HOOKS = {
    (_CORE, "revert_weight_conversion"): "model state_dict",
    (_CORE, "WeightConverter.convert"): "self",
    (_CORE, "WeightConverter.add_tensor"): "self target_key source_key",
}


def is_exportable(model: "PreTrainedModel") -> bool:
    """Whether its own save_pretrained is one that is known here. A quantizer has a format of its own."""
    own = getattr(type(model), "save_pretrained", None)
    if peft_models.is_peft_model(model):
        return own is sys.modules["peft"].PeftModel.save_pretrained
    has_quantizer = getattr(model, "hf_quantizer", None) is not None and not peft_models.has_adapter(model)
    return is_pretrained_model(model) and own is _base_method() and not has_quantizer


def _base_method() -> Callable:
    return sys.modules[MODELING].PreTrainedModel.save_pretrained


def is_tied(model: "PreTrainedModel", name: str) -> bool:
    """Whether the weight `name` is one of a pair that from_pretrained ties."""
    return any(name in pair for pair in tied_weights(model).items())


def keys_to_skip(model: "PreTrainedModel", tensors: Mapping[str, object]) -> set[str]:
    """The names that from_pretrained does not need."""
    ties = tied_weights(model)
    tied = {target for target, source in ties.items() if source in tensors and tensors.get(target) is tensors[source]}
    return (tied | set(getattr(model, "_keys_to_ignore_on_save", None) or ())) & tensors.keys()


def save_configs(model: "PreTrainedModel", folder: Path, untied: bool) -> None:
    """Have the model's own method write its configs and any remote code to `folder`. No collective.

    Args:
        untied: write tie_word_embeddings=False.

    Raises:
        NotImplementedError: the model is quantized.
    """
    if not is_pretrained_model(model):
        return
    if getattr(model, "hf_quantizer", None) is not None:
        raise NotImplementedError("A quantized model cannot be exported from shards, or merged. Save its adapter.")
    config = copy.deepcopy(model.config)
    for part in (config, config.get_text_config()) if untied else ():
        part.tie_word_embeddings = False
    with Patch(vars(model), config=config, _hf_peft_config_loaded=False):
        save = type(model).save_pretrained
        takes = inspect.signature(save).parameters.values()
        if not any(option.name == "state_dict" or option.kind is option.VAR_KEYWORD for option in takes):
            save = _base_method()
        with quantizers.without_dequantize_conversions(model):
            save(model, folder, state_dict={})
    for path in folder.glob("model*.safetensors*"):
        path.unlink()


class WeightConversions:
    """Undoes what from_pretrained did to the checkpoint's names and layout, such as fusing experts.

    Attributes:
        renamed: the stored name of each tensor that is stored as it is.
        groups: the names of the others, by those that are converted together.
    """

    def __init__(self, model: "PreTrainedModel", specs: dict[str, torch.Tensor], names: list[str],
                 original_format: bool) -> None:
        self._model, self._specs = model, specs
        self.renamed = {name: name for name in names}
        self.groups: list[list[str]] = []
        if not (original_format and is_pretrained_model(model)) or is_version_4():
            return
        if missing := first_missing(_HOOKS):
            warn_fallback(missing, "the weights are saved as the model has them, as with save_original_format=False")
            return
        converter = sys.modules[_CORE].WeightConverter
        add_tensor = converter.add_tensor
        groups: dict[str, list[str]] = {}
        # 5.0 returns its errors too.
        nothing: Any = ({}, None) if "conversion_errors" in inspect.signature(converter.convert).parameters else {}

        def record(self: "WeightConverter", target_key: str, source_key: str, *args: object, **kwargs: object) -> None:
            groups.setdefault(target_key, []).append(source_key)
            add_tensor(self, target_key, source_key, *args, **kwargs)

        with Patch(converter, add_tensor=record, convert=lambda *_, **__: nothing):
            stored = self._revert({name: specs[name] for name in names})
        self.groups = [sorted(group) for group in groups.values()]
        name_of = {id(specs[name]): name for name in names}
        self.renamed = {name_of[id(spec)]: key for key, spec in stored.items()}

    def convert(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The tensors to store, by stored name, for the whole `tensors` of one group."""
        with self._true_shapes():
            try:
                with _WithoutCopies():
                    return self._revert(tensors)
            except RuntimeError:
                return self._revert(tensors)

    def _revert(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        with quantizers.without_dequantize_conversions(self._model):
            return sys.modules[_CORE].revert_weight_conversion(self._model, dict(tensors))

    @contextmanager
    def _true_shapes(self) -> Iterator[None]:
        """Some conversions decide by the shape of the model's parameter."""
        find = self._model.get_parameter
        with Patch(self._model, get_parameter=lambda name: self._specs[name] if name in self._specs else find(name)):
            yield


class _WithoutCopies(TorchFunctionMode):
    """The writer takes views. A conversion that needs the copy fails, and is run again."""

    def __torch_function__(self,
                           function: Callable,
                           types: tuple[type, ...],
                           args: tuple = (),
                           kwargs: dict | None = None) -> Any:
        return args[0] if function is torch.Tensor.contiguous else function(*args, **(kwargs or {}))


@contextmanager
def deferring_rotation(trainer: Any) -> Iterator[Callable[[], None]]:
    """A context in which Trainer deletes no old checkpoint. It yields a function that does so afterwards."""
    module, calls = sys.modules["transformers.trainer"], list[Callable]()
    owner, name = (module, "rotate_checkpoints") if hasattr(module, "rotate_checkpoints") else (trainer,
                                                                                                "_rotate_checkpoints")
    if (rotate := getattr(owner, name, None)) is None:
        raise missing_name_error("Trainer's rotate_checkpoints for checkpoint.async_save")

    def run() -> None:
        for call in calls:
            call()

    with Patch(vars(owner), **{
            name: lambda *args, **kwargs: calls.append(functools.partial(rotate, *args, **kwargs))
    }):
        yield run


def callbacks_on_save(trainer: Any) -> list[str]:
    """The names of Trainer's callbacks that act on a new checkpoint. W&B's and MLflow's do so only if they upload."""
    default = sys.modules["transformers.trainer_callback"].TrainerCallback.on_save
    return [
        type(callback).__name__ for callback in trainer.callback_handler.callbacks
        if getattr(callback.on_save, "__func__", None) is not default and getattr(callback, "_log_model", "checkpoint")
        == "checkpoint" and getattr(callback, "_log_artifacts", True)
    ]
