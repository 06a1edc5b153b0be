# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes one transformers model, called with one rank's slice, act as it does on the whole sequence."""

import functools
import logging
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals import models
from deepspeed.utils import log_dist_once

from . import one_graph, refusals
from .attention import Routes, SequenceMask
from .config import Memory
from .forward_guard import ForwardGuard
from .inputs import WINDOW_PLACE, LABEL_KEYS, WindowPlace, complete_inputs, is_per_token, tag_in, tokens_of
from .layout import Layout, SliceTag, gather_sequence, own_slice, tag_of
from .loss import LOSS_WEIGHT, weighted
from .model_loss import ModelLoss, loss_of, mean_over_ranks, with_loss, zero_without_labels
from .patches import Patched, TracedPatch, patch_method
from .savings import Savings
from .whole_sequence import gather_router_logits, rotary_for_whole_length

_BYPASS = ('With "sequence_parallel" in the config, a training batch must come from engine.shard_loader(loader), '
           "which slices it and weights its tokens. Call engine(**batch) with all of its keys.")


@dataclass(frozen=True)
class Settings:
    """How one model is sequence-parallel.

    Args:
        group: None for a sequence-parallel size of 1, which only weights the loss.
        loader_only: only a loader's batches are slices. Otherwise any input is one.
        was_registered: so is any input with shift_labels, as Trainer gives them.
    """
    group: Any
    loader_only: bool = False
    was_registered: bool = False
    disable_in_eval: bool = False
    allow_token_mixing: bool = False
    memory: Memory = Memory()


@dataclass
class _Forward:
    """What lasts for one call on a slice."""
    entry: Any
    layout: Layout
    loss: ModelLoss
    own_mask: torch.Tensor | None
    own_router_logits: tuple | None = field(default=None, init=False)


class SequenceParallelModel:
    """The patches on one model. Get them with `attach`."""

    _attached: "weakref.WeakKeyDictionary[Any, weakref.ref[SequenceParallelModel]]" = weakref.WeakKeyDictionary()

    def __init__(self, model: Any, settings: Settings) -> None:
        self.settings = settings
        self.path = models.path_to_backbone(model)
        # The engine that will detach it, and where the latest batch lies in its accumulation window.
        self.owner: object = None
        self.window_place: WindowPlace | None = None
        # Whether the forward that is running is for a loss of whole sequences, which needs no weight of tokens.
        self.scores_sequences = False
        self.savings = Savings(self.path, settings.memory)
        self._backbone = self.path[-1]
        self._layers = set(model.modules())
        self._parameters = {part: models.forward_parameters(part) for part in self.path}
        self._routes = Routes()
        if settings.group is not None:
            self._routes.open(hf_attention.implementation(self._backbone.config) or "")
        self._checked: set[str] = set()
        self._current: _Forward | None = None
        self._unsliced = False

        varies = models.rope_depends_on_length(self._backbone.config)
        rotaries = filter(models.is_rotary_embedding, self._backbone.modules()) if varies else ()
        self.guard = ForwardGuard(self.path, self._forward, self._traced, dict.fromkeys(rotaries, self._rotary),
                                  lambda: self._unsliced)
        self._undo = [self.guard.remove, self.savings.remove]
        if hasattr(type(model), "generate"):
            self._undo.append(patch_method(model, "generate", self._call_unsliced))
        self._wrap_loss_function()

    def _wrap_loss_function(self) -> None:
        """Again before each forward, since a script may set its own at any time."""
        model = self.path[0]
        if models.predicts_next_token(model) and not isinstance(original := model.loss_function, Patched):
            patched = TracedPatch(lambda: original, self._loss_function, functools.partial(one_graph.loss, original))
            self._undo.append(models.swap_loss_function(model, patched))

    @classmethod
    def of(cls, model: Any) -> "SequenceParallelModel | None":
        return cls._attached[model]() if model in cls._attached else None

    @classmethod
    def has_layer(cls, layer: Any) -> bool:
        return any(layer in attached._layers for reference in cls._attached.values() if (attached := reference()))

    @classmethod
    def settings_in(cls, group: Any) -> Settings:
        """For a model beside the one that is trained, so that both take the same inputs for slices."""
        others = (attached.settings for reference in cls._attached.values() if (attached := reference()))
        latest = [settings for settings in others if settings.group is group][-1:] or [Settings(group)]
        return replace(latest[0], disable_in_eval=False, memory=Memory(latest[0].memory.tiled_loss))

    @classmethod
    def attach(cls, model: Any, settings: Settings) -> "SequenceParallelModel":
        """A second call replaces the first."""
        if settings.group is not None:
            refusals.refuse_unfit_model(models.path_to_backbone(model), allow_token_mixing=settings.allow_token_mixing)
        if earlier := cls.of(model):
            earlier.detach()
        attached = cls(model, settings)
        cls._attached[model] = weakref.ref(attached)
        return attached

    def detach(self) -> None:
        if self.of(self.path[0]) is self:
            del self._attached[self.path[0]]
        self._routes.clear()
        while self._undo:
            self._undo.pop()()

    # torch.compile skips these frames, and compiles the model's own forward.
    @torch.compiler.disable(recursive=False)
    def _forward(self, part: Any, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if self._unsliced or (self._current is not None and part is not self._backbone):
            return forward(*args, **kwargs)
        names = self._names_of(part, forward) if args else []
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        if len(args) > len(names) or tokens_of(inputs) is None:
            # A subclass with arguments of its own leaves the work to its backbone, which cannot shift labels.
            if part is not self._backbone and (inputs.get("labels") is None or inputs.get("shift_labels") is not None):
                return forward(*args, **kwargs)
            raise ValueError(f"Call a sequence-parallel {type(part).__name__} with input_ids or inputs_embeds, and "
                             "pass its other arguments by name.")
        if self._current is not None:
            return self._inner_backbone(forward, inputs, self._current)

        tag = tag_in(inputs)
        extras = {**(tag.inputs if tag else {}), **inputs}
        inputs = {key: value for key, value in inputs.items() if key not in (LOSS_WEIGHT, WINDOW_PLACE)}
        weight, place = extras.get(LOSS_WEIGHT), extras.get(WINDOW_PLACE)
        self.window_place = None if place is None else WindowPlace(*place.tolist())
        if self.window_place and self.window_place.labels < 0 and inputs.get("labels") is not None:
            raise ValueError("This batch had no labels when shard_loader padded and weighted it. Have your loader or "
                             "its collate_fn add them.")
        if self.settings.group is None:
            run = functools.partial(self._weighted, forward, weight)
        elif self.takes_for_slice(part, inputs, weight=weight):
            run = functools.partial(self._sliced, part, forward, tag, weight)
        else:
            return self._whole_sequence(forward, inputs)
        as_dict = inputs.get("return_dict")
        if getattr(part.config, "return_dict", True) if as_dict is None else as_dict:
            return run(inputs)
        output = run({**inputs, "return_dict": True})
        return output.to_tuple() if hasattr(output, "to_tuple") else output

    @torch.compiler.disable
    def _names_of(self, part: Any, forward: Callable) -> list[str]:
        """A forward that is not the class's may take its arguments in another order."""
        return models.positional_names(forward) or self._parameters[part]

    def _traced(self, part: Any, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """In the place of _forward under torch.compile(fullgraph=True)."""
        inputs = {**dict(zip(self._parameters[part], args, strict=False)), **kwargs}
        if self._current is not None or self.settings.group is None:
            # Only a part of the model is compiled, or only the loss is weighted. Both need the host.
            return self._forward(part, forward, *args, **kwargs)
        if (self._unsliced or one_graph.TRACE.group is not None or tokens_of(inputs) is None
                or not self.takes_for_slice(part, inputs, weight=inputs.get(LOSS_WEIGHT))):
            return forward(*args, **kwargs)
        is_bypassed = part is not self.path[0] and self.guard.is_replaced(self.path[0])
        return one_graph.forward_on_slice(self.path, self.settings.group, forward, inputs,
                                          "a forward that was replaced after registering" if is_bypassed else "")

    @torch.compiler.disable(recursive=False)
    def _weighted(self, forward: Callable, weight: Any, inputs: dict) -> Any:
        self._wrap_loss_function()
        with self.savings.in_forward(inputs):
            output = self._call_unsliced(forward, **inputs)
        if weight is None or inputs.get("labels") is None:
            return output
        return with_loss(output, weighted(loss_of(output), weight))

    def takes_for_slice(self, part: Any, inputs: Mapping, *, weight: Any) -> bool:
        tag = tag_in(inputs)
        if (tag and tag.group) or weight is not None:
            return True
        if not self.settings.loader_only:
            return part.training or not self.settings.disable_in_eval
        if self.settings.was_registered and inputs.get("shift_labels") is not None:
            return True
        if inputs.get("shift_labels") is not None or (part.training and torch.is_grad_enabled()):
            raise ValueError(_BYPASS)
        return False

    def _whole_sequence(self, forward: Callable, inputs: dict) -> Any:
        output = self._call_unsliced(forward, **inputs)
        for tensor in tree_leaves(output) if self.settings.loader_only else ():
            if torch.is_tensor(tensor) and tensor.grad_fn is not None:
                tensor.register_hook(_refuse_backward)
        return output

    @torch.compiler.disable(recursive=False)
    def _call_unsliced(self, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        before, self._unsliced = self._unsliced, True
        try:
            return function(*args, **kwargs)
        finally:
            self._unsliced = before

    @torch.compiler.disable(recursive=False)
    def _sliced(self, part: Any, forward: Callable, tag: SliceTag | None, weight: Any, inputs: dict) -> Any:
        current = self._begin(part, inputs, tag, weight)
        with self._running(current), self.savings.in_forward(inputs):
            output = forward(**inputs)
        return self._finish(current, output, forward)

    @torch.compiler.disable
    def _begin(self, part: Any, inputs: dict, tag: SliceTag | None, weight: Any) -> _Forward:
        group, backbone = self.settings.group, self._backbone
        self._wrap_loss_function()
        own_positions = inputs.get("position_ids") is not None and not (tag and "position_ids" in tag.made)
        media = [
            key for key in self._parameters[part] if part.config is not backbone.config and key not in (
                *self._parameters[backbone], *LABEL_KEYS) and any(map(torch.is_tensor, tree_leaves(inputs.get(key))))
        ]
        layout = complete_inputs(inputs,
                                 group,
                                 tag,
                                 media,
                                 gaps_split=hf_attention.splits_at_gaps(backbone, inputs),
                                 is_causal=functools.partial(models.is_causal, backbone))
        if layout.given_pattern and layout.length // layout.size <= (models.narrowest_window(backbone.config)
                                                                     or 0) < layout.length:
            raise ValueError(
                f"A slice is no longer than the window of {type(part).__name__}, so its 4-D mask does not "
                "show whether that window is meant. Pass a 2-D mask. For no window, turn it off in the "
                "model's config.")
        left_padded = not bool((layout.valid_BS[:, :-1] >= layout.valid_BS[:, 1:]).all())
        if not own_positions and models.numbers_tokens_itself(backbone, padded=left_padded):
            raise ValueError(f"{type(part).__name__} numbers its tokens in a way of its own, which it cannot do on a "
                             "slice. Put position_ids for the whole sequence in the batch.")
        for key in LABEL_KEYS:
            if inputs.get(key) is not None:
                inputs[key] = inputs[key].to(tokens_of(inputs).device)
        loss = ModelLoss(inputs, group, shifts=models.predicts_next_token(part), weight=weight)
        current = _Forward(part, layout, loss, inputs.get("attention_mask"))

        if media:
            # Images lie anywhere in the sequence, so every rank embeds all of it, and the backbone takes the slice.
            rows, length = tokens_of(inputs).shape[:2]
            if inputs.get("inputs_embeds") is not None:
                raise ValueError(f"With {', '.join(media)}, pass input_ids, not inputs_embeds.")
            for key, value in inputs.items():
                if key not in (*LABEL_KEYS, "position_ids") and is_per_token(value, rows, length):
                    inputs[key] = gather_sequence(value, group)
            numbered = own_positions or not models.numbers_image_tokens_itself(self.path)
            inputs["position_ids"] = layout.position_ids if numbered else None
        elif part is not backbone and current.own_mask is not None and models.has_router_loss(backbone.config):
            inputs["attention_mask"] = layout.valid_BS.to(current.own_mask)
        return current

    @torch.compiler.disable
    def _running(self, current: _Forward) -> ExitStack:
        implementation: Any = hf_attention.implementation(self._backbone.config)
        refusals.refuse_unwrapped_implementation(implementation, type(current.entry).__name__)
        self._routes.open(implementation)
        with ExitStack() as stack:
            stack.enter_context(hf_attention.masks_made_by(implementation, self._make_mask))
            if implementation not in self._checked:
                stack.push(lambda failed, *_: None if failed else self._checked.add(implementation))
                stack.enter_context(refusals.every_attention_wrapped(self._backbone, self.settings.group))
            self._current = current
            stack.callback(setattr, self, "_current", None)
            return stack.pop_all()

    @torch.compiler.disable
    def _make_mask(self, config: Any, mask_function: Callable) -> SequenceMask | None:
        if self._current is None or not any(config is part.config for part in self.path):
            return None
        implementation: Any = hf_attention.implementation(self._backbone.config)
        layout = self._current.layout
        # Flash attention takes no 4-D mask, and its layers keep their windows.
        given = layout.given_pattern if hf_attention.mask_kind(implementation) != "flash" else None
        return SequenceMask(layout, given or hf_attention.read_pattern(mask_function), implementation,
                            type(self._current.entry).__name__)

    @torch.compiler.disable(recursive=False)
    def _inner_backbone(self, forward: Callable, inputs: dict, current: _Forward) -> Any:
        layout, rows = current.layout, len(current.layout.valid_BS)
        if inputs.get("visual_pos_masks") is not None:
            raise ValueError(f"{type(current.entry).__name__} adds image features in several layers, which sequence "
                             "parallelism cannot slice. Train it on text, or without sequence parallelism.")
        for key, value in inputs.items():
            if key == "position_ids" and value is not None and value.shape[-1] == layout.length:
                inputs[key] = own_slice(value, layout.group, -1).clone()
                SliceTag(layout.group, {}, layout=layout, model_is_checked=True).put_on(inputs[key])
            elif key != "position_ids" and is_per_token(value, rows, layout.length):
                inputs[key] = own_slice(value, layout.group).clone()
        output = forward(**inputs)
        current.own_router_logits = gather_router_logits(output, layout.group)
        return output

    @torch.compiler.disable
    def _finish(self, current: _Forward, output: Any, forward: Callable) -> Any:
        name = type(current.entry).__name__
        result: Any = output if isinstance(output, Mapping) else {}
        if getattr(result.get("logits"), "ndim", None) == 2:
            problem = (f"{name} gives one result for a whole sequence, and takes it from each slice. Train it without "
                       "sequence parallelism.")
            if self.settings.loader_only:
                raise ValueError(problem)
            # An older script may read only the result of the rank that has the last token.
            log_dist_once(problem, ranks=[0], level=logging.WARNING)
        if current.own_router_logits is not None and result.get("router_logits") is not None:
            result["router_logits"] = current.own_router_logits
        if torch.is_tensor(result.get("aux_loss")):
            if current.own_router_logits is None:
                raise ValueError(f"{name} computes an auxiliary loss from its slice alone. Turn that loss off, or "
                                 "train it without sequence parallelism.")
            # The same value. This tells the engine that it is no rank's share.
            result["aux_loss"] = mean_over_ranks(result["aux_loss"], self.settings.group)
        return current.loss.finish(output, forward, name)

    @torch.compiler.disable
    def _rotary(self, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        # A layer that is run again in backward has only the tag to go by.
        if self._current is None and (self._unsliced or not any(map(tag_of, (*args, *kwargs.values())))):
            return forward(*args, **kwargs)
        return rotary_for_whole_length(forward, self.settings.group, args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _loss_function(self, loss_function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        return zero_without_labels(loss_function, self._current.loss if self._current else None, args, kwargs)


def _refuse_backward(_: torch.Tensor) -> NoReturn:
    raise ValueError(_BYPASS)
