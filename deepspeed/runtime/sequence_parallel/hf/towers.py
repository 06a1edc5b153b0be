# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps ZeRO in step when some replicas' batches have images, video or audio, and others' have none.

ZeRO gathers a tower's weights and reduces their gradients on all ranks together. So before each call of a tower, the
ranks agree on which is next. One that has nothing for it runs it on another rank's input, and uses none of the result.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.hf_internals import media
from deepspeed.utils.method_patching import MethodPatch

from ..context import use_context

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class TowersInStep:
    """For the models on `path`, which leads from the model to its backbone."""

    def __init__(self, path: list["PreTrainedModel"]) -> None:
        self._backbone = path[-1]
        self._model, self._methods = media.feature_methods(path)
        self._is_running = False
        self._unused: list[torch.Tensor] = []

    @torch.compiler.disable
    def in_forward(self, sp_size: int, *, is_on_all_ranks: bool) -> ExitStack:
        """The block for one forward. It adds a small collective over all ranks for each tower's call, and one more.

        Args:
            is_on_all_ranks: this forward is known to be, even if it does not train.
        """
        with ExitStack() as stack:
            if self._methods and dist.get_world_size() > sp_size and self._is_needed(is_on_all_ranks):
                stack.callback(self._unused.clear)
                for index, name in enumerate(self._methods):
                    stack.enter_context(MethodPatch(self._model, name, functools.partial(self._features, index)))
                # Before ZeRO-3's own hook, which gathers weights.
                stack.enter_context(
                    self._backbone.register_forward_pre_hook(self._before_backbone, prepend=True, with_kwargs=True))
            return stack.pop_all()

    def _is_needed(self, is_on_all_ranks: bool) -> bool:
        text = set(self._backbone.parameters())
        towers = [param for param in self._model.parameters() if param not in text]
        trains = torch.is_grad_enabled() and self._model.training
        if any(hasattr(param, "ds_id") for param in towers):
            return trains or is_on_all_ranks
        return trains and is_on_all_ranks and any(param.requires_grad for param in towers)

    @torch.compiler.disable(recursive=False)
    def _features(self, index: int, method: Callable, /, *args: object, **kwargs: object) -> Any:
        # One such method may call another.
        if self._is_running:
            return method(*args, **kwargs)
        self._wait_for_turn(index, (args, kwargs))
        return self._run(method, args, kwargs)

    @torch.compiler.disable
    def _before_backbone(self, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        self._wait_for_turn(len(self._methods), None)
        while self._unused and kwargs.get("inputs_embeds") is not None:
            kwargs["inputs_embeds"] = kwargs["inputs_embeds"] + self._unused.pop().to(kwargs["inputs_embeds"])
        return args, kwargs

    @torch.compiler.disable
    def _wait_for_turn(self, index: int, call: tuple[tuple, dict] | None) -> None:
        device = get_accelerator().current_device_name()
        while True:
            wanted = torch.empty(dist.get_world_size(), dtype=torch.long, device=device)
            dist.all_gather_into_tensor(wanted, wanted.new_tensor([index]))
            indices = wanted.tolist()
            if (first := min(indices)) == max(indices):
                return
            lender = indices.index(first)
            lent = [self._cheapest(*call) if call and dist.get_rank() == lender else None]
            dist.broadcast_object_list(lent, lender)
            if first == index:
                return
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), lent[0])
            with use_context(None):
                output = self._run(getattr(self._model, self._methods[first]), args, kwargs)
            self._unused += [
                leaf[..., :0].sum() for leaf in tree_leaves(media.used_features(output))
                if torch.is_tensor(leaf) and leaf.requires_grad
            ]

    def _cheapest(self, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if media.is_grid_call(self._model, args):
            args, kwargs = media.smallest_item(self._model, *args), media.without_tensors(kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), (args, kwargs))

    def _run(self, method: Callable, args: tuple, kwargs: dict) -> Any:
        self._is_running = True
        try:
            return method(*args, **kwargs)
        finally:
            self._is_running = False
