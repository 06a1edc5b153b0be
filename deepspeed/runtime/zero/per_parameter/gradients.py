# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The gradients of an accumulation window as the script sees them: which parameters have one, and its values."""

import functools
import logging
import weakref
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed.comm.flags import all_reduce_any
from deepspeed.comm.store_barrier import wait_for_all
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.backward_passes import current_node, in_backward, will_run
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.runtime.zero.access import parameter_classes, weights
from deepspeed.runtime.zero.access.sharded_tensor import ShardedTensor
from deepspeed.runtime.zero.access.source import Kept, Source, of_rank_0
from deepspeed.runtime.zero.hooks import layer_units
from deepspeed.runtime.zero.hooks.leaf_gradients import is_filler
from deepspeed.runtime.zero.per_parameter.gradient_stores import GradientStore
from deepspeed.runtime.zero.per_parameter.layouts import shape_of
from deepspeed.runtime.zero.sharding.zero_parameter import has_shard
from deepspeed.utils import groups, log_dist_once
from deepspeed.utils.patching import Handles

_HINT = "ZeRO has sharded the gradients, so every rank must make the same call."


class GradientWindow:
    """Each parameter that the optimizer holds has it as `ds_gradients`.

    Attributes:
        present: the parameters whose `.grad` is not None, the same on all ranks.
        is_accumulating: a backward that trains has reached the engine's outputs, and is still running.

    Args:
        divisor: gives the accumulation steps in a plain loss.backward(), which the engine has not divided, or else 1.
    """

    def __init__(self, store: GradientStore, names: dict[nn.Parameter, str], divisor: Callable[[], int]) -> None:
        self._find_divisor, self._divisor = divisor, 1
        self.store, self.layout, self.names = store, store.layout, names
        self.present: set[nn.Parameter] = set()
        self.is_accumulating = False
        # Ranks take different paths through a leaf module, and give zeros to what they have not used.
        self._in_leaves = {param for param in self.layout.places if _is_in_leaf(param)}
        self._used_in_leaves: set[nn.Parameter] = set()
        self._is_unsettled = self._is_reduced = self._is_unfinished = self._all_drop = False
        self._whole = [param for param in self.layout.places if not has_shard(param)]
        # For the safe_get and safe_set functions, which start from a parameter.
        self.whole_steps: Any = None
        self._handed_out: weakref.WeakSet[Gradient] = weakref.WeakSet()
        self._shown: list[nn.Parameter] = []
        self._hooked: set[nn.Parameter] = set()
        self._handles = Handles()
        self._hook(self.layout.places if store.needs_hook() else self._in_leaves)
        for param in self.layout.places:
            vars(param)["ds_gradients"] = self

    def _hook(self, params: Iterable[nn.Parameter]) -> None:
        """A hook takes time, so stage 3's usual loop has none."""
        for param in params:
            if param not in self._hooked and param.requires_grad:
                self._hooked.add(param)
                self._handles.add(handle := param.register_hook(functools.partial(self._before_accumulation, param)))
                # It goes first, so that the script's hooks see the divided gradient.
                hooks: Any = param._backward_hooks
                for key in [key for key in hooks if key != handle.id]:
                    hooks[key] = hooks.pop(key)

    def remove(self) -> None:
        self.hide()
        self._handles.remove()
        for param in self.layout.places:
            if vars(param).get("ds_gradients") is self:
                del vars(param)["ds_gradients"]

    # What the engine and ZeRO report.

    def _before_accumulation(self, param: nn.Parameter, grad: torch.Tensor | None) -> torch.Tensor | None:
        # torch.autograd.grad runs a parameter's hooks too.
        if grad is None or not will_run(current_node()):
            return None
        self._before_adding(param)
        self.present.add(param)
        self._is_unsettled = True
        if self._in_leaves and param in self._in_leaves and not is_filler(grad):
            self._used_in_leaves.add(param)
        return None if (divisor := self.divisor()) == 1 else grad / divisor

    def _before_adding(self, param: nn.Parameter) -> None:
        if not self.is_accumulating:
            # It is still that of the last backward. If this one ends the window, its epilogue catches up.
            self.layout.zero.set_gradient_accumulation_boundary(False)
        self.store.before_accumulation(param)

    def divisor(self) -> int:
        """Gradients are divided here, and not at the outputs, since a penalty's passes no output."""
        return self._divisor if self.is_accumulating else self._find_divisor()

    def queued(self, param: nn.Parameter) -> None:
        self.present.add(param)
        self._is_unsettled = True
        self.store.queued(param)

    def reduced(self) -> None:
        self._agree_on_present()
        self.store.reduced()

    def _agree_on_present(self) -> None:
        self._is_unsettled, self._is_reduced = False, True
        if self.store.is_replicated:
            # Whole buffers are all-reduced, so ranks may have used different parameters.
            self.present = self._on_any_rank(list(self.layout.places), self.present)

    def _on_any_rank(self, params: list[nn.Parameter], own: set[nn.Parameter]) -> set[nn.Parameter]:
        votes = all_reduce_any([param in own for param in params], self.layout.zero.dp_process_group)
        return {param for param, vote in zip(params, votes, strict=True) if vote}

    def was_set(self, param: nn.Parameter) -> None:
        self.present.add(param)
        self._used_in_leaves.add(param)

    def before_backward(self) -> None:
        self.hide()
        self.is_accumulating, self._divisor = True, self._find_divisor()
        if self._divisor > 1:
            self._hook(self.layout.places)
        self.store.before_backward()

    def after_backward(self, ends_window: bool) -> None:
        self.is_accumulating, self._is_unfinished, self._all_drop = False, not ends_window, False
        self.store.after_backward()
        self.show()

    def before_step(self) -> set[nn.Parameter]:
        """A collective. Returns the parameters that have a gradient on any rank."""
        self.hide()
        if len(self.present) < len(self.layout.places):
            self.adopt(param for param in self._whole if param not in self.present)
        self._settle()
        self.keep_handed_out(self.present)
        self.store.before_step()
        if not self._in_leaves:
            return self.present
        order = [param for param in self.layout.places if param in self._in_leaves]
        return self.present - (self._in_leaves - self._on_any_rank(order, self._used_in_leaves))

    def after_step(self) -> None:
        self.present, self._used_in_leaves = set(), set()
        self.is_accumulating = self._is_unsettled = self._is_reduced = self._is_unfinished = False

    def show(self) -> None:
        """Stage 3's parameters show theirs whenever they are released."""
        if self.present and not self._shown:
            self._shown = self._whole
            for param in self._shown:
                parameter_classes.show_gradient(param)

    def hide(self) -> None:
        for param in self._shown:
            parameter_classes.make_plain(param)
        self._shown = []

    def take(self, param: Any, grad: torch.Tensor, accumulator: object) -> bool:
        """Reduce at once the gradient of a use outside the module, unless autograd has more to do with it."""
        has_other_hooks = (len(param._backward_hooks or ()) > (param in self._hooked)
                           or len(param._post_accumulate_grad_hooks or ()) > 1)
        if not will_run(accumulator):
            return False
        if torch.is_grad_enabled() or has_other_hooks:
            self._hook([param])
            return False
        self._before_adding(param)
        with weights.true_shape(param):
            own, grad = param.grad, (grad / self.divisor()).contiguous()
            param.grad = grad if own is None else own.add_(grad)
        self._used_in_leaves.add(param)
        self.layout.zero.reduce_ready_partitions_and_remove_grads(param)
        return True

    # What the script does.

    def is_shown(self) -> bool:
        """In a hook, and under coalesce_grad_reduction, `.grad` is this rank's own."""
        return not (in_backward() or getattr(self.layout.zero, "_coalesce_grad_reduction", False))

    def of(self, param: nn.Parameter) -> torch.Tensor | None:
        if param not in self.present:
            return None
        self._handed_out.add(source := Gradient(self, param))
        return ShardedTensor(source)

    def keep_handed_out(self, params: Container[nn.Parameter]) -> None:
        """Before these gradients go: what the script still holds of them keeps its values, as a tensor would."""
        for source in [source for source in self._handed_out if source.param in params]:
            source.kept = Kept(source, source.read(), source.span)
            self._handed_out.remove(source)

    def assign(self, param: nn.Parameter, value: torch.Tensor | None) -> None:
        """`param.grad = value`. Values that differ by rank are reduced as a backward's are. A collective."""
        if value is None:
            return self.drop([param])
        source = Gradient(self, param)
        if isinstance(value, ShardedTensor) and value.stands_for(source):
            return
        value = parameter_classes.values_of(value).detach().clone()
        if value.shape != source.shape:
            raise RuntimeError(f"{source.name} has the shape {tuple(source.shape)}, not {tuple(value.shape)}.")
        source.prepare(writes=True)
        whole = source.agree(value.to(torch.promote_types(value.dtype, torch.float32)))
        self.keep_handed_out({param})
        self.write(param, whole.view(-1)[source.span or slice(None)], replaces=True)

    def adopt(self, params: Iterable[nn.Parameter]) -> None:
        """A collective. Take over what is in `.grad` and has not passed ZeRO."""
        grads = {param: param.grad for param in params if param.grad is not None}
        # All go first, or the first write would have ZeRO reduce the others, which lack the loss scale.
        for param in grads:
            param.grad = None
        for param in list(grads):
            self.assign(param, grads.pop(param))

    def drop(self, params: Iterable[nn.Parameter]) -> None:
        """A collective if some have a gradient that has been reduced."""
        if not (params := [param for param in params if param in self.present]):
            return
        if self._is_unfinished:
            log_dist_once(
                "zero_grad() has dropped the gradients of an unfinished accumulation window, as it does in PyTorch. "
                "If they were to add up, remove the call: engine.step() clears them after each update.",
                ranks=[0],
                level=logging.WARNING)
        self.keep_handed_out(set(params))
        is_local = self.store.stays_local and not self._is_reduced
        if not is_local:
            if not self._all_drop:
                wait_for_all("zero_grad", self.layout.zero.dp_process_group, "zero_grad()", _HINT)
                self._all_drop = True
            self._settle()
        for param in params:
            if is_local:
                self.store.drop_local(param)
            else:
                self.write(param, torch.zeros(()), replaces=True)
            self.present.remove(param)
            self._used_in_leaves.discard(param)
        if not self.present:
            self.store.emptied()

    def clear(self) -> None:
        """Before a load puts another window in its place."""
        self.hide()
        self._is_unfinished, self._all_drop = False, True
        self.drop(self.layout.places)
        self._all_drop = False

    def local(self) -> dict[nn.Parameter, torch.Tensor] | None:
        """This rank's own sums, with the loss scale. None if any has been reduced."""
        if not self.store.stays_local or self._is_reduced:
            return None
        self.hide()
        sums = {param: self.store.local(param) for param in self.layout.places if param in self.present}
        self.show()
        return {param: grad for param, grad in sums.items() if grad is not None}

    def set_local(self, param: nn.Parameter, grad: torch.Tensor) -> None:
        """After `clear`: put back what `local` gave."""
        self.store.set_local(param, grad)
        self.was_set(param)
        self._is_unsettled = True

    def _settle(self) -> None:
        if self._is_unsettled or not self._is_reduced:
            self.store.settle()
            self._agree_on_present()

    def read(self, param: nn.Parameter) -> torch.Tensor:
        """This rank's piece, without a loss scale. A collective if any gradient is still local."""
        self._settle()
        piece, scale = self.store.copies(param)[0], self.store.scale()
        if param not in self.present:
            return torch.zeros_like(piece)
        return piece if scale == 1 else piece.float() / scale

    @torch.no_grad()
    def write(self, param: nn.Parameter, piece: torch.Tensor, replaces: bool = False) -> None:
        self._settle()
        copies, scale = self.store.copies(param), self.store.scale()
        piece = piece.to(copies[0].device) * scale if scale != 1 else piece
        if scale > 1 and not replaces:
            # The step must still see an overflow that clipping by value would hide.
            piece = torch.where(copies[0].isfinite(), piece, copies[0])
        for copy in copies:
            copy.copy_(piece)
        self.store.changed(param)
        if replaces:
            self.was_set(param)


def _is_in_leaf(param: nn.Parameter) -> bool:
    return hasattr(param, "ds_z3_leaf_module") and not layer_units.is_unit(param.ds_z3_leaf_module)


class Gradient(Source):
    """That of the whole batch so far, as one device would have it."""
    hint = _HINT

    def __init__(self, window: GradientWindow, param: nn.Parameter) -> None:
        self._window, self.param = window, param
        self.name = f"the gradient of {window.names.get(param)}"
        self.key, self.group = self.name, window.layout.process_group(param)
        self.shape, self.dtype, self.device = shape_of(param), param.dtype, param.device
        if not window.store.is_replicated:
            self.span, self.layout = window.layout.places[param].span, window.layout.key(param)

    def prepare(self, writes: bool) -> None:
        super().prepare(writes)
        zero = self._window.layout.zero
        if getattr(self.param, "use_muon",
                   False) and not (has_shard(self.param) or self._window.store.is_replicated or zero.cpu_offload):
            raise RuntimeError(f"At ZeRO stages 1 and 2 the config's Muon replaces {self.name} with its update in "
                               "backward. Use gradient_clipping in the config, stage 3, or torch.optim.Muon.")

    def read(self) -> torch.Tensor:
        return self._window.read(self.param)

    def write(self, piece: torch.Tensor) -> None:
        self._window.write(self.param, piece)

    def agree(self, operand: torch.Tensor) -> torch.Tensor:
        """Operands that differ by rank are reduced as a backward's gradients are."""
        first, ranks = of_rank_0(operand, self.group), dist.get_world_size(self.group)
        own = operand.detach().to(first.device)
        if not own.is_floating_point() or not all_reduce_any([not torch.equal(first, own)], self.group)[0]:
            return first
        dist.all_reduce(mean := first.copy_(own) / (ranks // groups._get_sequence_parallel_world_size()),
                        group=self.group)
        return mean

    def check_norm(self) -> None:
        if is_moe_param(self.param) or is_model_parallel_parameter(self.param):
            raise RuntimeError(f"With expert or tensor parallelism {self.name} differs between ranks, so a norm over "
                               "all gradients would too. Use gradient_clipping in the config, and "
                               "engine.get_global_grad_norm().")
