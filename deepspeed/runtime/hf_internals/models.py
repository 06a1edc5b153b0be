# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How a transformers model is put together, and which of its parts look at the whole sequence."""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from .code import functions_in, names_used
from .names import missing_name_error, model_base_class

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# The layer types whose only link between tokens is the registered attention function.
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}
# Packages whose forwards read shift_labels themselves, without loss_function.
_FUSED_LOSSES = ("liger_kernel.", "cut_cross_entropy.")
LENGTH_DEPENDENT_ROPE = re.compile("dynamic|longrope|long_mscale")
_TOWER = re.compile("(Vision|Image|Audio|Speech).*(Model|Encoder)$")
_ROUTER = re.compile("Router|Gating|Experts|Moe|MoE")
_MLP = re.compile("(mlp|feedforward|ffn)$", re.IGNORECASE)
_NOT_PER_TOKEN = re.compile("(?i:expert|router|gating|moe|batchnorm)|(Conv|Pad)[123]d|RNN|LSTM|GRU")


def outermost_models(module: nn.Module) -> Iterator["PreTrainedModel"]:
    base_class = model_base_class()
    if base_class is not None and isinstance(module, base_class):
        yield module
    elif base_class is not None:
        for child in module.children():
            yield from outermost_models(child)


def path_to_backbone(model: "PreTrainedModel") -> list["PreTrainedModel"]:
    """`model`, and the models nested in it down to the one that embeds the text and holds its layers."""
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return [model]
    base_class: Any = model_base_class()
    return [model] + [
        module for module in model.modules()
        if module is not model and isinstance(module, base_class) and any(embedding is m for m in module.modules())
    ]


def text_config(config: "PretrainedConfig") -> "PretrainedConfig":
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def forward_parameters(model: nn.Module) -> list[str]:
    """The names that forward takes by position. A subclass may hide them behind *args."""
    for cls in type(model).__mro__:
        if "forward" in vars(cls):
            parameters = list(inspect.signature(vars(cls)["forward"]).parameters.values())[1:]
            if names := [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]:
                return names
    return []


def predicts_next_token(model: "PreTrainedModel") -> bool:
    """Whether `model` shifts its labels by one token."""
    return model.can_generate() and not model.config.is_encoder_decoder and not _takes_shifted_labels(type(model))


def _takes_shifted_labels(kind: Any) -> bool:
    """The decoders of encoder-decoder models compare each token's logits with the label in the same place."""
    return kind.__module__.startswith("transformers.") and _has_unshifted_cross_entropy(inspect.unwrap(kind.forward))


@functools.cache
def _has_unshifted_cross_entropy(forward: FunctionType) -> bool:
    if not str(getattr(forward, "__module__",
                       "")).startswith("transformers.") or "CrossEntropyLoss" not in forward.__code__.co_names:
        return False
    code = re.sub(r'(?s)""".*?"""|#[^\n]*', "", inspect.getsource(forward))
    return not re.search(r"loss_function|shift|roll|labels\[", code)


def pools_a_sequence(model: "PreTrainedModel") -> bool:
    """Whether its head gives one result for each sample, as a classifier's or a reward model's does."""
    return any("ForSequenceClassification" in kind.__name__ for kind in type(model).__mro__)


def cache_in(values: Mapping[str, Any]) -> Any:
    """The cache of keys and values among a model's inputs or outputs, or None."""
    return next((values[key] for key in values if key in ("cache", "past_key_values") and values[key] is not None),
                None)


def swap_loss_function(model: "PreTrainedModel", replacement: Callable) -> Callable[[], None]:
    """Give this one model another loss_function. Returns the function that undoes it."""
    attribute = getattr(type(model), "loss_function", None)
    if not isinstance(attribute, property) or attribute.fset is None:
        raise missing_name_error("a settable PreTrainedModel.loss_function")
    had_its_own, original = "_loss_function" in vars(model), model.loss_function
    model.loss_function = replacement

    def undo() -> None:
        if model.loss_function is replacement:
            model.loss_function = original
            if not had_its_own:
                del model._loss_function

    return undo


def is_stock_loss(loss_function: Callable) -> bool:
    return loss_function is getattr(sys.modules.get("transformers.loss.loss_utils"), "ForCausalLMLoss", None)


def stock_loss_arguments(logits: torch.Tensor,
                         labels: torch.Tensor,
                         vocab_size: int,
                         num_items_in_batch: torch.Tensor | int | None = None,
                         ignore_index: int = -100,
                         shift_labels: torch.Tensor | None = None,
                         **_: object) -> tuple[torch.Tensor, int, torch.Tensor | int | None]:
    """From a call of that loss: each token's target, the target that does not count, and the divisor if given."""
    return next_tokens(labels,
                       ignore_index) if shift_labels is None else shift_labels, ignore_index, num_items_in_batch


def next_tokens(labels: torch.Tensor, ignore_index: int) -> torch.Tensor:
    return nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)


def may_read_shift_labels(forward: Callable, *, written_for_slices: bool, used_loss_function: bool) -> bool:
    """Whether a forward that gave no loss_function its shift_labels can be trusted to have used them.

    Args:
        written_for_slices: the caller passed shift_labels, so code of its own will expect them.
        used_loss_function: it called one without them.
    """
    # functools.wraps copies __module__, but not the globals.
    packages = {function: function.__globals__.get("__name__", "") for function in functions_in(forward)}
    stock = [function for function, package in packages.items() if package.startswith("transformers.")]
    others = packages.keys() - set(stock)
    if any(packages[function].startswith(_FUSED_LOSSES) or _takes_shift_labels(function) for function in others):
        return True
    # A wrapper has a loss of its own if the forward inside would have called loss_function.
    has_own_loss = not stock or (not used_loss_function and "loss_function" in stock[-1].__code__.co_names)
    return written_for_slices and has_own_loss and (bool(others) or not stock)


def _takes_shift_labels(function: FunctionType) -> bool:
    """As a parameter or from its keywords, and not only to drop them. A variable of that name is its own shift."""
    code, steps = function.__code__, list(dis.get_instructions(function))
    if "shift_labels" in code.co_varnames[:code.co_argcount + code.co_kwonlyargcount]:
        return any("LOAD_" in step.opname and "shift_labels" in step.argrepr.split(", ") for step in steps)
    for index, step in enumerate(steps):
        if step.opname == "LOAD_CONST" and step.argval == "shift_labels":
            following = (later.opname for later in steps[index:] if not re.search("CONST|CALL", later.opname))
            if next(following, None) not in ("POP_TOP", "DELETE_SUBSCR", "CONTAINS_OP"):
                return True
    return False


def positional_names(forward: Callable) -> list[str]:
    """Those in the code that is called, which functools.wraps hides."""
    function = forward.__func__ if isinstance(forward, MethodType) else forward
    if not isinstance(function, FunctionType):
        return []
    return list(function.__code__.co_varnames[function is not forward:function.__code__.co_argcount])


def uses_the_registry(layer: nn.Module) -> bool:
    """Whether the code of an attention layer looks its function up there."""
    return "ALL_ATTENTION_FUNCTIONS" in names_used(layer)


def keeps_to_the_registry(layer: nn.Module) -> bool:
    """The same for its forward alone, which a script may have replaced."""
    return any("ALL_ATTENTION_FUNCTIONS" in function.__code__.co_names for function in functions_in(layer.forward))


def is_tower(module: nn.Module) -> bool:
    """Whether it is a model that encodes images or sound."""
    return isinstance(module, model_base_class() or ()) and bool(_TOWER.search(type(module).__name__))


def text_modules(backbone: nn.Module) -> dict[str, nn.Module]:
    """Its named modules, without those of any tower that it holds."""
    towers = [module for module in backbone.modules() if module is not backbone and is_tower(module)]
    inside = {module for tower in towers for module in tower.modules()}
    return {name: module for name, module in backbone.named_modules() if module not in inside}


def holds_a_router(module: nn.Module) -> bool:
    return any(_ROUTER.search(type(part).__name__.removeprefix(_family(part))) for part in module.modules())


def _family(module: nn.Module) -> str:
    """The start of its class's name that is its model's name, which may have "Moe" in it."""
    length = len(type(module).__module__.rpartition(".modeling_")[2].replace("_", ""))
    return type(module).__name__[:length] if ".modeling_" in type(module).__module__ else ""


def attention_layers(backbone: nn.Module) -> dict[str, nn.Module]:
    """The innermost modules that say they are attention."""

    def is_attention(module: nn.Module) -> bool:
        return type(module).__name__.endswith("Attention") or "is_causal" in vars(module)

    return {
        name: module
        for name, module in text_modules(backbone).items()
        if is_attention(module) and sum(map(is_attention, module.modules())) == 1
    }


def mlps(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost feed-forward parts that treat each token by itself. Routers stay outside: losses read them."""
    for child in module.children():
        is_dense = _MLP.search(type(child).__name__) and not any(
            _NOT_PER_TOKEN.search(f"{name} {type(part).__name__}") for name, part in child.named_modules())
        # Fused experts take each token, the experts that it chose, and their weights.
        if is_dense or (type(child).__name__.endswith("Experts") and len(forward_parameters(child)) == 3):
            yield child
        else:
            yield from mlps(child)


def blocks(root: nn.Module) -> list[nn.Module]:
    """The layers of the models in `root`, as those name them for splitting across devices."""
    names = {name for module in root.modules() for name in getattr(type(module), "_no_split_modules", None) or ()}
    return [
        layer for holder in root.modules() if isinstance(holder, nn.ModuleList) for layer in holder
        if type(layer).__name__ in names
    ]


def outer_norms(backbone: nn.Module) -> list[nn.Module]:
    """The norms of single tokens that lie outside the layers."""
    return [child for child in backbone.children() if re.search("(RMS|Layer)Norm$", type(child).__name__)]


def shows_inner_outputs(backbone: "PreTrainedModel", inputs: Mapping) -> bool:
    """Whether this forward is to return something from inside the layers, such as their routers' logits."""
    options = vars(backbone.config) | {key: value for key, value in inputs.items() if value is not None}
    return any(value is True for key, value in options.items()
               if key.lstrip("_").startswith("output_") and key != "output_hidden_states")


def records_outputs(hook: object) -> bool:
    """Whether it is one of the hooks that transformers leaves on modules, and that act only for such a forward."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def is_causal(backbone: "PreTrainedModel") -> bool:
    parts = (backbone.config, *attention_layers(backbone).values())
    return all(getattr(part, "is_causal", True) for part in parts)


def is_known_to_be_causal(backbone: "PreTrainedModel") -> bool:
    """Attention that bypasses the registry does not say."""
    layers = attention_layers(backbone).values()
    return bool(layers) and is_causal(backbone) and all(hasattr(layer, "is_causal") for layer in layers)


def narrowest_window(config: "PretrainedConfig | None") -> int | None:
    if set(getattr(config, "layer_types", None) or ()) == {"full_attention"}:
        return None
    return min(filter(None, (getattr(config, key, None) for key in ("sliding_window", "attention_chunk_size"))),
               default=None)


def narrows_a_given_mask(config: "PretrainedConfig | None") -> bool:
    """Before transformers 4.53, the layers of such a model add their window to a 4-D mask. Others take it as it is."""
    return "hybrid" in (getattr(config, "cache_implementation", None) or "")


def unusual_layer_types(config: "PretrainedConfig | None") -> list[str]:
    return sorted(set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS)


def layer_kinds(backbone: "PreTrainedModel") -> list[str]:
    """As its config names them, and "moe" if it has experts."""
    keys = ("layer_types", "layers_block_type", "attn_layers")
    named = next(filter(None, (getattr(backbone.config, key, None) for key in keys)), None)
    kinds = set(named or ["attention" if attention_layers(backbone) else "recurrent"])
    return sorted(kinds | ({"moe"} if any(map(holds_a_router, backbone.children())) else set()))


def layers_of_type(backbone: "PreTrainedModel", kind: str) -> list[nn.Module]:
    """The decoder layers that config.layer_types gives this type. Empty if they are not in one list."""
    kinds = backbone.config.layer_types
    lists = (module for module in backbone.modules()
             if isinstance(module, nn.ModuleList) and len(module) == len(kinds))
    return [layer for layer, its_kind in zip(next(lists, ()), kinds, strict=False) if its_kind == kind]


def accelerate_allows_token_mixing() -> bool:
    """accelerate has its own switch for this, and does not pass it on."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    handler = getattr(getattr(state, "_shared_state", {}).get("parallelism_config"), "sp_handler", None)
    return bool(getattr(handler, "sp_allow_recurrent_layers", False))


def adds_virtual_tokens(root: nn.Module) -> bool:
    """peft's prompt and prefix tuning."""
    configs = [getattr(module, "peft_config", {}) for module in root.modules() if hasattr(type(module), "get_prompt")]
    return any(config.is_prompt_learning for by_name in configs for config in by_name.values())


def rope_depends_on_length(config: "PretrainedConfig | None") -> bool:
    parameters = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    return bool(LENGTH_DEPENDENT_ROPE.search(str(parameters)))


def is_length_dependent_rotary(module: nn.Module) -> bool:
    if not hasattr(module, "rope_type") or "position_ids" not in inspect.signature(module.forward).parameters:
        return False
    return bool(LENGTH_DEPENDENT_ROPE.search(str(module.rope_type))) or rope_depends_on_length(
        getattr(module, "config", None))


def has_router_loss(model: "PreTrainedModel") -> bool:
    configs = (model.config, text_config(model.config))
    return any(hasattr(config, "output_router_logits")
               for config in configs) or "output_router_logits" in forward_parameters(model)


def numbers_image_tokens_itself(path: list["PreTrainedModel"]) -> bool:
    return any(hasattr(model, "get_rope_index") for model in path)


def numbers_tokens_itself(backbone: nn.Module, *, padded: bool) -> bool:
    """Whether, without position_ids, the model would use other positions than 0, 1, 2, ..."""
    if own_numbering(backbone) is not None:
        return True
    return padded and any(
        _counts_from_mask(module)
        for module in backbone.modules() if module is backbone or "Position" in type(module).__name__)


def own_numbering(backbone: nn.Module) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """From input_ids to position_ids, for a model that counts from its padding's id, as RoBERTa does."""
    for module in backbone.modules():
        if hasattr(module, "create_position_ids_from_input_ids"):
            return functools.partial(cast(Any, module).create_position_ids_from_input_ids,
                                     padding_idx=module.padding_idx)
    return None


def _counts_from_mask(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "cumsum" in code.co_names


def has_query_temperature(module: nn.Module) -> bool:
    """Whether an attention layer scales each query by its index in the layer's input."""
    return bool(getattr(module, "attn_temperature_tuning", False)) and not getattr(module, "use_rope", True)


def query_temperature(module: nn.Module, index_S: torch.Tensor) -> torch.Tensor:
    """The factors that such a layer has for these indices."""
    layer: Any = module
    return 1 + layer.attn_scale * ((index_S + 1.0) / layer.floor_scale).floor().log1p()
