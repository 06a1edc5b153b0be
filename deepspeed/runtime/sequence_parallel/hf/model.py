# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The forward of one sequence-parallel model: from a slice to its context, through the layers, to its loss."""

import functools
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_leaves

from deepspeed.runtime.hf_internals import attention as hf_attention
from deepspeed.runtime.hf_internals import checkpointing, models
from deepspeed.utils.method_patching import MethodPatch, TracedWrapper, Wrapper
from deepspeed.utils.patching import Handles, Patch

from ..attention.strategy import get_attention_strategy
from ..config import AttentionSplit, MemoryConfig
from ..context import SequenceContext, context_of, use_context
from ..data.inputs import build_context
from ..data.keys import ACCUMULATION_STEP, LABEL_KEYS, LOSS_WEIGHT, AccumulationStep, tokens_of
from ..data.tags import BatchTag, tag_in
from ..loss.label_share import LabelShare
from ..loss.token_mean import weighted, weighted_result
from ..memory.optimizations import MemoryOptimizations
from . import fullgraph, refusals
from .adapters.installed import ModelAdapters
from .dispatcher import DISPATCHER
from .forward_guard import ForwardGuard
from .generation import generate_in_shares
from .loss import ModelLoss, loss_of, with_loss, loss_of_slice
from .mask import sequence_masks
from .numbering import with_own_numbering
from .one_rank import apart_on_one_rank, context_for_one_rank
from .pooled import PooledForward, whole_inputs
from .recomputation import checkpoints_reenter
from .throughput import Throughput
from .towers import TowersInStep
from .whole_batch import ReplicaRun, WholeBatchForward

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_BYPASS = ('With "sequence_parallel" in the config, a training batch must come from engine.shard_loader(loader), '
           "which slices it and weights its tokens. Call engine(**batch) with all of its keys. Under "
           "Trainer or accelerate, let accelerator.prepare make the engine.")


@dataclass(frozen=True)
class ModelSettings:
    """How one model is sequence-parallel.

    Attributes:
        group: None for a sequence-parallel size of 1, which only weights the loss and keeps documents apart.
        loader_only: only a loader's batches are slices. Otherwise any input is one.
        was_registered: so is any input with shift_labels, as Trainer gives them.
    """
    group: ProcessGroup | None
    loader_only: bool = False
    was_registered: bool = False
    disable_in_eval: bool = False
    allow_token_mixing: bool = False
    memory: MemoryConfig = MemoryConfig()
    attention_strategy: str = "ulysses"
    split: AttentionSplit = AttentionSplit()


class SequenceParallelModel:
    """All changes to one transformers model, from `attach()` to `detach()`.

    Raises:
        ValueError: if the model cannot be exact on a slice.
    """

    _attached: "weakref.WeakValueDictionary[int, SequenceParallelModel]" = weakref.WeakValueDictionary()

    def __init__(self, model: "PreTrainedModel", settings: ModelSettings) -> None:
        self.model, self.settings = model, settings
        # The model, and those nested in it down to the backbone. A caller may enter at any of them.
        self._path = models.path_to_backbone(model)
        self._backbone = self._path[-1]
        get_attention_strategy(settings.attention_strategy)
        if settings.group is not None:
            refusals.refuse_unfit_model(self._path, self._new_adapters())
        self._towers = TowersInStep(self._path)
        self.modules = set(model.modules())
        # The engine that will detach it, and where the latest batch lies in its optimizer step.
        self.owner: object = None
        self.accumulation_step: AccumulationStep | None = None
        self.throughput: Throughput | None = None
        self.label_share: LabelShare | None = None
        # Whether the forward that is running is for a loss of whole sequences, which needs no weight of tokens.
        self.scores_sequences = False
        self._parameters = {part: models.forward_parameters(part) for part in self._path}
        self._checkpointed_layers = checkpointing.layers(self._backbone)
        self._checked_implementations: set[str | None] = set()
        self._handles, self._token = Handles(), object()
        # That of the forward on a slice which is running, if one is.
        self._loss: ModelLoss | None = None
        self._is_unsliced = False
        self._whole: WholeBatchForward | None = None

    @classmethod
    def of(cls, model: nn.Module) -> "SequenceParallelModel | None":
        return cls._attached.get(id(model))

    @classmethod
    def all(cls) -> list["SequenceParallelModel"]:
        """In the order in which they were attached."""
        return list(cls._attached.values())

    def attach(self) -> "SequenceParallelModel":
        """Takes the place of any earlier one on the model. If it fails, that one stays."""
        if earlier := self.of(self.model):
            earlier.detach()
        try:
            self._install()
        except BaseException:
            self.detach()
            if earlier:
                earlier.attach()
            raise
        return self

    def _new_adapters(self) -> ModelAdapters:
        return ModelAdapters(self._path,
                             has_slices=self.settings.group is not None,
                             allow_token_mixing=self.settings.allow_token_mixing)

    def _install(self) -> None:
        self._adapters = self._new_adapters()
        self.memory = MemoryOptimizations(self.model, self._backbone, self.settings.memory,
                                          self._adapters.overlaps_a_mixer, self._adapters.is_at_work_in)
        self._handles.add(self.memory, self._adapters, functools.partial(DISPATCHER.release, self._token))
        self._adapters.install()
        self._unfit_for_fullgraph = self._adapters.unfit_for_fullgraph()
        if self.settings.group is not None:
            self._intercept_attention()
        self.guard = ForwardGuard(self._path, self._forward, self._traced, lambda: self._is_unsliced)
        self._handles.add(self.guard)
        if hasattr(type(self.model), "generate"):
            self._handles.add(MethodPatch(self.model, "generate", self._generate))
        self._wrap_loss_function()
        self._attached[id(self.model)] = self
        self._handles.add(functools.partial(self._attached.pop, id(self.model), None))

    def detach(self) -> None:
        self._handles.remove()

    def take_whole_batches(self, run: ReplicaRun | None) -> None:
        """From the Trainer or Accelerator of `run`, in the place of slices. None ends that."""
        self._whole = None if run is None else WholeBatchForward(run, self._path, self._body_on_slice,
                                                                 self._call_unsliced, self.memory.lazy_logits_if_tiled)

    @torch.compiler.disable
    def _intercept_attention(self) -> None:
        config = self._backbone.config
        implementation = hf_attention.implementation(config)
        DISPATCHER.acquire(self._token, implementation, config.model_type if self._adapters.has_mixers else None,
                           self._adapters.sliced_attention if implementation == "eager" else ())

    def gathered_parts(self) -> list[str]:
        return self._adapters.gathered_parts()

    def recomputes_adapted_layers(self) -> bool:
        """Whether backward will run a layer that has an adapter again."""
        adapted = {module for _, module in self._adapters.on_layers}
        return any(layer.training and checkpointing.is_on(layer) and not adapted.isdisjoint(layer.modules())
                   for layer in self._checkpointed_layers)

    def _wrap_loss_function(self) -> None:
        """Again before each forward, since a script may set its own at any time."""
        if models.predicts_next_token(self.model) and not isinstance(original := self.model.loss_function, Wrapper):
            wrapper = TracedWrapper(lambda: original, self._loss_function, functools.partial(fullgraph.loss, original))
            self._handles.add(models.swap_loss_function(self.model, wrapper))

    # torch.compile skips these frames, and compiles the model's own forward.
    @torch.compiler.disable(recursive=False)
    def _forward(self, part: "PreTrainedModel", forward: Callable, /, *args: object, **kwargs: object) -> Any:
        """Every call of a model on the path comes here."""
        if self._is_unsliced or self._loss is not None:
            return forward(*args, **kwargs)
        names = self._names_of(part, forward) if args else []
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        if self._whole is not None:
            # The labels of a whole batch never reach a slice.
            self._count_labels(None, inputs, None)
            return self._whole(part, forward, args, kwargs, inputs)
        if len(args) > len(names) or tokens_of(inputs) is None:
            # A subclass with arguments of its own leaves the work to its backbone, which cannot shift labels.
            if part is not self._backbone and (inputs.get("labels") is None or inputs.get("shift_labels") is not None):
                return forward(*args, **kwargs)
            raise ValueError(f"Call a sequence-parallel {type(part).__name__} with input_ids or inputs_embeds, and "
                             "pass its other arguments by name.")

        tag = tag_in(inputs)
        weight = self._take_loader_keys(inputs, tag)
        if self.settings.group is None:
            run = functools.partial(self._on_one_rank, part, forward, weight)
        elif self.is_slice(part, inputs, weight=weight):
            pools = len(self._path) > 1 and part is self.model and models.pools_a_sequence(part)
            run = functools.partial(self._pooled if pools else self._on_slice, part, forward, tag, weight)
        else:
            return self._on_whole_sequences(forward, inputs)
        as_dict = inputs.get("return_dict")
        if getattr(part.config, "return_dict", True) if as_dict is None else as_dict:
            return run(inputs)
        output = run({**inputs, "return_dict": True})
        return output.to_tuple() if hasattr(output, "to_tuple") else output

    @torch.compiler.disable(recursive=False)
    def _on_slice(self, part: "PreTrainedModel", forward: Callable, tag: BatchTag | None, weight: torch.Tensor | None,
                  inputs: dict) -> Any:
        check = self._prepare()
        context = self._build_context(part, inputs, tag, weight, check)
        loss = self._make_loss(part, inputs, context)
        with self.memory.in_forward(inputs), self._running(part, context, loss, check):
            output = self._call_adapted(part, forward, inputs)
        return self._finish(part, forward, loss, output)

    @torch.compiler.disable(recursive=False)
    def _body_on_slice(self, part: "PreTrainedModel", forward: Callable, tag: BatchTag, inputs: dict) -> Any:
        """A part without a head, and so without a loss."""
        check = self._prepare()
        context = self._build_context(part, inputs, tag, None, check)
        with self.memory.in_forward({}), self._running(part, context, self._make_loss(part, {}, context), check):
            return self._call_adapted(part, forward, inputs)

    @torch.compiler.disable(recursive=False)
    def _pooled(self, part: "PreTrainedModel", forward: Callable, tag: BatchTag | None, weight: torch.Tensor | None,
                inputs: dict) -> Any:
        assert self.settings.group is not None
        own = {key: value for key, value in inputs.items() if key not in LABEL_KEYS}
        context = torch.compiler.disable(build_context)(own,
                                                        self.settings.group,
                                                        tag,
                                                        gaps_split=False,
                                                        is_causal=functools.partial(models.is_causal, self._backbone))
        whole, call = whole_inputs(context, inputs | own, tag), PooledForward(self.settings.group, self._body_on_slice)
        head = WholeBatchForward(call.run, self._path, call.on_slice, self._call_unsliced, nullcontext)
        with Patch(self, _whole=head):
            return call.finish(head(part, forward, (), whole, whole), weight)

    @torch.compiler.disable(recursive=False)
    def _call_adapted(self,
                      part: "PreTrainedModel",
                      forward: Callable,
                      inputs: dict,
                      *,
                      is_on_all_ranks: bool = True) -> Any:
        group = self.settings.group
        with self._towers.in_forward(1 if group is None else group.size(), is_on_all_ranks=is_on_all_ranks):
            adapted_forward, adapters = self._adapters.for_call(part, forward)
            with adapters:
                return adapted_forward(**self._adapters.inputs_for(part, inputs))

    @torch.compiler.disable
    def _prepare(self) -> refusals.AttentionCheck | None:
        """Follows what a script may have changed since the last forward. Returns a check if this one needs it."""
        self._wrap_loss_function()
        fullgraph.TRACE.is_plain = False
        if self._adapters.refresh():
            self._checked_implementations.clear()
            self._unfit_for_fullgraph = self._adapters.unfit_for_fullgraph()
        implementation = hf_attention.implementation(self._backbone.config)
        refusals.refuse_unfit_model(self._path, self._adapters)
        self._intercept_attention()
        return None if implementation in self._checked_implementations else refusals.AttentionCheck()

    @torch.compiler.disable
    def _build_context(self, part: "PreTrainedModel", inputs: dict, tag: BatchTag | None, weight: torch.Tensor | None,
                       check: refusals.AttentionCheck | None) -> SequenceContext:
        assert self.settings.group is not None
        context = build_context(inputs,
                                self.settings.group,
                                tag,
                                gaps_split=hf_attention.splits_at_gaps(self._backbone, inputs),
                                is_causal=functools.partial(models.is_causal, self._backbone))
        if not self._adapters.gathers_backbone:
            context = with_own_numbering(context, self._backbone, inputs)
            refusals.refuse_unfit_batch(part, self._backbone, context)
        context = replace(context,
                          loss_weight=weight,
                          strategy=self.settings.attention_strategy,
                          split=self.settings.split,
                          timer=self.throughput.timer if self.throughput and torch.is_grad_enabled() else None,
                          attention_observer=check.observe if check else None)
        context.attach_to(inputs["position_ids"])
        self._begin(context, inputs, weight)
        return context

    @torch.compiler.disable
    def _begin(self, context: SequenceContext | None, inputs: dict, weight: torch.Tensor | None) -> None:
        self.memory.allow_tiled_layers(context, inputs, is_on_all_ranks=weight is not None or self._whole is not None)
        self._count_labels(context, inputs, weight)
        if self.throughput is not None and torch.is_grad_enabled():
            self.throughput.count(self._path, context, inputs, self._weight_unless_filler(weight))

    @torch.compiler.disable
    def _count_labels(self, context: SequenceContext | None, inputs: dict, weight: torch.Tensor | None) -> None:
        if self.label_share is not None and torch.is_grad_enabled():
            self.label_share.count(context, inputs, self._weight_unless_filler(weight))

    def _weight_unless_filler(self, weight: torch.Tensor | None) -> torch.Tensor | float | None:
        dealt = None if self._whole is None else self._whole.run.round
        return 0.0 if dealt and dealt.is_filler else weight

    @torch.compiler.disable
    def _make_loss(self, part: "PreTrainedModel", inputs: dict, context: SequenceContext) -> ModelLoss:
        return ModelLoss(inputs, context, shifts=models.predicts_next_token(part))

    @torch.compiler.disable
    def _running(self, part: "PreTrainedModel", context: SequenceContext, loss: ModelLoss,
                 check: refusals.AttentionCheck | None) -> ExitStack:
        """The block in which the model's layers see `context`."""
        implementation = hf_attention.implementation(self._backbone.config)
        with ExitStack() as stack:
            stack.enter_context(self.guard.guarding())
            stack.enter_context(use_context(context))
            stack.enter_context(checkpoints_reenter(self._checkpointed_layers, context))
            stack.enter_context(sequence_masks(self._path, context, type(part).__name__))
            if check is not None:
                stack.push(lambda failed, *_: None if failed else self._checked_implementations.add(implementation))
                stack.enter_context(check.watching(self._backbone, self._adapters.covered_modules()))
                stack.enter_context(self._adapters.trying_unknown_layers())
            self._loss = loss
            stack.callback(setattr, self, "_loss", None)
            return stack.pop_all()

    @torch.compiler.disable
    def _finish(self, part: "PreTrainedModel", forward: Callable, loss: ModelLoss, output: Any) -> Any:
        refusals.refuse_unfit_output(part, output, may_pool_a_slice=not self.settings.loader_only)
        return loss.finish(output, forward, type(part).__name__)

    def is_slice(self, part: "PreTrainedModel", inputs: Mapping, *, weight: torch.Tensor | None) -> bool:
        """Whether `inputs` are one. Raises for a training batch that should be, but is not from the loader."""
        if self._whole is not None:
            return False
        tag = tag_in(inputs)
        if (tag and tag.group) or weight is not None or context_of(inputs.get("position_ids")):
            return True
        if not self.settings.loader_only:
            return part.training or not self.settings.disable_in_eval
        if self.settings.was_registered and inputs.get("shift_labels") is not None:
            return True
        if inputs.get("shift_labels") is not None or (part.training and torch.is_grad_enabled()):
            raise ValueError(_BYPASS)
        return False

    @torch.compiler.disable
    def _take_loader_keys(self, inputs: dict, tag: BatchTag | None) -> torch.Tensor | None:
        """Removes what engine.shard_loader added to `inputs`, and returns the loss's weight."""
        from_tag = tag.inputs if tag else {}
        weight, step = (inputs.pop(key, from_tag.get(key)) for key in (LOSS_WEIGHT, ACCUMULATION_STEP))
        self.accumulation_step = None if step is None else AccumulationStep(*step.tolist())
        if self.accumulation_step and self.accumulation_step.labels < 0 and inputs.get("labels") is not None:
            raise ValueError("This batch had no labels when shard_loader padded and weighted it. Have your loader or "
                             "its collate_fn add them.")
        return weight

    @torch.compiler.disable
    def _names_of(self, part: "PreTrainedModel", forward: Callable) -> list[str]:
        """A forward that is not the class's may take its arguments in another order."""
        return models.positional_names(forward) or self._parameters[part]

    @torch.compiler.disable(recursive=False)
    def _on_one_rank(self, part: "PreTrainedModel", forward: Callable, weight: torch.Tensor | None,
                     inputs: dict) -> Any:
        self._wrap_loss_function()
        with self.memory.in_forward(inputs):
            output = self._call_unsliced(self._keeping_documents_apart, part, forward, weight, inputs)
        if weight is not None and models.pools_a_sequence(part):
            output["logits"] = weighted_result(output["logits"], weight)
        if weight is None or inputs.get("labels") is None:
            return output
        return with_loss(output, weighted(loss_of(output), weight))

    @torch.compiler.disable(recursive=False)
    def _keeping_documents_apart(self, part: "PreTrainedModel", forward: Callable, weight: torch.Tensor | None,
                                 inputs: dict) -> Any:
        context = context_for_one_rank(self._path,
                                       self._adapters,
                                       inputs,
                                       self.settings.split,
                                       tiles_layers=self.memory.tiles_layers(is_on_all_ranks=weight is not None))
        self._begin(context, inputs, weight)
        with apart_on_one_rank(self._path, self._adapters, self._checkpointed_layers, context, inputs):
            if context is None or context.is_plain:
                with self._towers.in_forward(1, is_on_all_ranks=weight is not None):
                    return forward(**inputs)
            self._intercept_attention()
            return self._call_adapted(part, forward, inputs, is_on_all_ranks=weight is not None)

    @torch.compiler.disable(recursive=False)
    def _generate(self, generate: Callable, /, *args: object, **kwargs: object) -> Any:
        if self._whole is None or not self._whole.run.generates_together or self._is_unsliced or args:
            return self._call_unsliced(generate, *args, **kwargs)
        return self._call_unsliced(generate_in_shares, self.model, generate, self._whole.run.replicas, kwargs)

    def _on_whole_sequences(self, forward: Callable, inputs: dict) -> Any:
        output = self._call_unsliced(forward, **inputs)
        for tensor in tree_leaves(output) if self.settings.loader_only else ():
            if torch.is_tensor(tensor) and tensor.grad_fn is not None:
                tensor.register_hook(_refuse_backward)
        return output

    @torch.compiler.disable(recursive=False)
    def _call_unsliced(self, function: Callable, /, *args: object, **kwargs: object) -> Any:
        before, self._is_unsliced = self._is_unsliced, True
        try:
            with use_context(None):
                return function(*args, **kwargs)
        finally:
            self._is_unsliced = before

    def _traced(self, part: "PreTrainedModel", forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        """In the place of _forward under torch.compile(fullgraph=True)."""
        inputs = {**dict(zip(self._parameters[part], args, strict=False)), **kwargs}
        if self._loss is not None or self.settings.group is None or self._whole is not None:
            # A part of the model compiled alone, a loss that is only weighted and a whole batch all need the host.
            return self._forward(part, forward, *args, **kwargs)
        if (self._is_unsliced or fullgraph.TRACE.group is not None or tokens_of(inputs) is None
                or not self.is_slice(part, inputs, weight=inputs.get(LOSS_WEIGHT))):
            return forward(*args, **kwargs)
        problem = self._unfit_for_fullgraph
        if part is not self.model and self.guard.is_replaced(self.model):
            problem = "a forward that was replaced after registering"
        elif self.settings.attention_strategy not in ("auto", "ulysses"):
            problem = "another attention_strategy than ulysses"
        return fullgraph.forward_on_slice(self._path, self.settings.group, forward, inputs, problem)

    @torch.compiler.disable(recursive=False)
    def _loss_function(self, loss_function: Callable, /, *args: object, **kwargs: object) -> Any:
        return loss_of_slice(loss_function, self._loss, args, kwargs)


def _refuse_backward(_: torch.Tensor) -> NoReturn:
    raise ValueError(_BYPASS)
