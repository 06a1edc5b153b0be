# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""How transformers chooses an attention function, and how it describes a mask."""

import inspect
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .code import globals_used, names_used
from .names import MODELING, find, is_version_4, missing_name_error, warn_fallback

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_MASKING = "transformers.masking_utils"

# The functions that masks are made from, with the pattern that each means and the variable that holds its size.
_PATTERNS = {
    "causal_mask_function": ("causal", None),
    "bidirectional_mask_function": ("all", None),
    # A slice shows only some boundaries between documents. They are worked out again for the whole sequence.
    "packed_sequence_mask_function": ("all", None),
    "sliding_window_overlay": ("behind", "sliding_window"),
    "sliding_window_bidirectional_overlay": ("around", "sliding_window"),
    "chunked_overlay": ("chunk", "chunk_size"),
    "blockwise_overlay": ("block", "block_sequence_ids"),
}
_MASK_KINDS = {"sdpa_mask": "sdpa", "flash_attention_mask": "flash", "flex_attention_mask": "flex"}


class Pattern(NamedTuple):
    """Which keys a query may see: a kind from the table above and its size, or "and" or "or" and their parts."""
    kind: str
    value: Any = None

    def has(self, kind: str) -> bool:
        return self.kind == kind or (self.kind in ("and", "or") and any(part.has(kind) for part in self.value))


def read_pattern(mask_function: Callable) -> Pattern:
    """Its kind is "unknown", and its value a name, if any part is not one of transformers' own."""
    qualified = getattr(mask_function, "__qualname__", repr(mask_function))
    name = qualified.split(".")[0] if getattr(mask_function, "__module__", None) == _MASKING else None
    if name is None:
        return Pattern("unknown", qualified)
    variables = inspect.getclosurevars(mask_function).nonlocals
    if name == "remap_positions_for_packed_sequence" and "mask_function" in variables:
        return read_pattern(variables["mask_function"])
    if name in ("and_masks", "or_masks") and "mask_functions" in variables:
        parts = [read_pattern(part) for part in variables["mask_functions"]]
        return next((part for part in parts if part.kind == "unknown"), Pattern(name.removesuffix("_masks"), parts))
    if name not in _PATTERNS or _PATTERNS[name][1] not in (None, *variables):
        return Pattern("unknown", qualified)
    kind, variable = _PATTERNS[name]
    return Pattern(kind, variable and variables[variable])


def separates_documents(mask_function: Callable) -> bool:
    """Whether transformers has found the packed documents itself, and this mask keeps them apart."""
    if not getattr(mask_function, "__qualname__", "").startswith("and_masks."):
        return False
    parts = inspect.getclosurevars(mask_function).nonlocals.get("mask_functions", ())
    return any(getattr(part, "__qualname__", "").startswith("packed_sequence_mask_function.") for part in parts)


def implementation(config: "PretrainedConfig | None") -> str | None:
    return getattr(config, "_attn_implementation", None)


def is_registered(name: str | None) -> bool:
    """Whether models reach this attention through the registry. They call their eager attention directly."""
    return name in registry() and not (name or "").endswith("eager")


def eager_functions(layers: Iterable[torch.nn.Module]) -> list[tuple[dict, str]]:
    """Where these attention layers find their eager function: the globals, and its name in them."""
    return [(holder, name) for layer in layers for name, holder in globals_used(
        layer, *(name for name in names_used(layer) if name.endswith("eager_attention_forward"))).items()]


def has_mask_registry() -> bool:
    return _mask_registry() is not None


def registry() -> MutableMapping[str, Callable]:
    if (functions := find(MODELING, "ALL_ATTENTION_FUNCTIONS")) is None:
        raise missing_name_error(f"{MODELING}.ALL_ATTENTION_FUNCTIONS")
    return functions


def intercept(name: str, make: Callable[[Callable[[], Callable]], Callable]) -> Callable[[], None]:
    """Put `make(core)` in the registry, where `core()` is the function that would be there. Returns the undo."""
    functions = registry()
    own, before = _override(functions, name), functions[name]
    # The program may register another function later.
    functions[name] = ours = make(lambda: own or getattr(functions, "_global_mapping", {}).get(name, before))

    def undo() -> None:
        if _override(functions, name) is ours:
            _restore(functions, name, own)

    return undo


def mask_kind(name: str) -> str | None:
    """The kind of mask that this attention takes: sdpa, flash, flex or additive. None if it is given no mask."""
    masks = _mask_registry()
    if masks is None:
        return next((kind for kind in ("flash", "flex", "sdpa") if kind in name),
                    "additive" if name == "eager" else None)
    if (make := getattr(masks, "_global_mapping", masks).get(name)) is None:
        return None
    # In transformers 4, sdpa's has a variant for each age of torch.
    maker = getattr(inspect.unwrap(make), "__name__", "").removesuffix("_recent_torch").removesuffix("_older_torch")
    return _MASK_KINDS.get(maker, "additive")


def splits_at_gaps(backbone: torch.nn.Module, inputs: dict) -> bool:
    """Whether, given no mask, the model takes a jump forward in the positions for the start of a document."""
    if _mask_registry() is None:
        return False
    config, use_cache = getattr(backbone, "config", None), inputs.get("use_cache")
    if use_cache is None:
        use_cache = getattr(config, "use_cache", False)
    checkpoints = getattr(backbone, "gradient_checkpointing", False) and backbone.training and torch.is_grad_enabled()
    return mask_kind(implementation(config) or "") != "flash" and (checkpoints or not use_cache)


def tells_its_window(config: "PretrainedConfig | None", kwargs: dict) -> bool:
    """Whether the arguments of a layer's attention function say which sliding window it has."""
    if "sliding_window" not in kwargs:
        return False
    if kwargs["sliding_window"] or _mask_registry() is not None or mask_kind(implementation(config) or "") == "flash":
        return True
    # One mask serves all layers, and has the config's window even where a layer names none, unless the layers differ.
    return getattr(config, "cache_implementation", None) == "hybrid"


def is_stock_sdpa(function: Callable) -> bool:
    return getattr(function, "__module__", None) == "transformers.integrations.sdpa_attention"


@contextmanager
def masks_made_by(name: str, make: Callable[["PretrainedConfig", Callable], object]) -> Iterator[None]:
    """Masks come from `make(config, mask_function)`, unless that gives None."""
    masks = _mask_registry()
    if masks is None or name not in masks:
        yield
        return
    own, original = _override(masks, name), masks[name]
    masks[name] = _MaskMaker(make, original)
    try:
        yield
    finally:
        _restore(masks, name, own)


class _MaskMaker:

    def __init__(self, make: Callable, original: Callable) -> None:
        self._make, self.__wrapped__ = make, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mask = self._make(kwargs.get("config"), kwargs.get("mask_function"))
        return self.__wrapped__(*args, **kwargs) if mask is None else mask


def _mask_registry() -> Any:
    """None before transformers 4.53, where each model builds its own mask."""
    masks = find(_MASKING, "ALL_MASK_ATTENTION_FUNCTIONS")
    if masks is None and not is_version_4():
        warn_fallback(f"{_MASKING}.ALL_MASK_ATTENTION_FUNCTIONS",
                      "sequence parallelism works out each layer's mask from the arguments of its attention")
    return masks


def _override(functions: MutableMapping, name: str) -> Callable | None:
    """What this registry has in place of the function that all share. A plain mapping has only its own."""
    return getattr(functions, "_local_mapping", functions).get(name)


def _restore(functions: MutableMapping, name: str, own: Callable | None) -> None:
    if own is None:
        del functions[name]
    else:
        functions[name] = own
