# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lays a ZeRO optimizer's buffers out anew for other parameters, and keeps their weights, state and gradients.

It runs the constructor again on the same object, so the result is what a new engine would have, in checkpoints too.
"""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from deepspeed.runtime.zero.access.source import joined
from deepspeed.runtime.zero.per_parameter.layouts import Layout, shape_of
from deepspeed.runtime.zero.utils import ZeRORuntimeException, is_quantized_partition
from deepspeed.utils.patching import Patch

if TYPE_CHECKING:
    from deepspeed.runtime.zero.per_parameter.support import PerParameter

_KEPT = ("_backward_hook_state _is_gradient_accumulation_boundary _global_grad_norm loss_scaler dynamic_loss_scale "
         "custom_loss_scaler external_loss_scale torch_autocast_gradscaler overflow clip_grad autoep_folding_spec "
         "autoep_folding_tp_group gradient_accumulation_steps").split()


def rebuild(support: "PerParameter", held: set[nn.Parameter]) -> None:
    """A collective. For a moment a rank has its share of the optimizer twice.

    Raises:
        ZeRORuntimeException: before anything is changed, if the buffers cannot hold these parameters.
    """
    zero, old, window = support.zero, support.layout, support.gradients
    _check(support, held)
    was_in_window = bool(window.present)
    gradients = {
        param: window.read(param).clone()
        for param in old.places if param in window.present and param in held
    }
    states = support.steps.export()
    window.remove()
    for hook in zero._grad_acc_hooks:
        hook.remove()
    kept = {name: vars(zero)[name] for name in _KEPT if name in vars(zero)}
    zero.per_parameter = None
    with ExitStack() as stack:
        # The constructor takes the parameters that require a gradient.
        for param in support.every_parameter():
            stack.callback(param.requires_grad_, param.requires_grad)
            param.requires_grad_(param in held)
        if support.stage == 3:
            zero.empty_partition_cache()
            stack.enter_context(Patch(zero, initialize_ds_offload=lambda **_: zero.parameter_offload))
        for param in old.places.keys() - held:
            _let_go(param)
        support.offer_groups()
        args, kwargs = zero.constructor_arguments
        type(zero).__init__(zero, *args, **kwargs)
        vars(zero).update(kept)
        support.take_layout(states)

    new = support.layout
    for param in [param for param in new.places if param in old.places]:
        before, now = old.places[param], new.places[param]
        new.masters[now.flat].detach()[now.at] = _moved(param, old.masters[before.flat].detach()[before.at], old, new)
    for param, piece in gradients.items():
        support.gradients.write(param, piece if window.store.is_replicated else _moved(param, piece, old, new), True)
    newcomers = [param for param in new.places if param not in old.places]
    if was_in_window:
        support.gradients.adopt(newcomers)
    for param in newcomers:
        # Left from earlier steps, when no optimizer cleared it.
        param.grad = None
    support.gradients.show()


def _moved(param: nn.Parameter, piece: torch.Tensor, old: Layout, new: Layout) -> torch.Tensor:
    if old.key(param) == new.key(param):
        return piece
    return joined(piece, old.places[param].span, shape_of(param),
                  new.process_group(param)).view(-1)[new.places[param].span]


def _let_go(param: Any) -> None:
    """It would keep the whole of the old buffer alive."""
    if hasattr(param, "ds_tensor"):
        param.ds_tensor.data = param.ds_tensor.data.clone()
    else:
        param.data = param.data.clone()
        vars(param).pop("_hp_mapping", None)


def _check(support: "PerParameter", held: set[nn.Parameter]) -> None:
    zero, again = support.zero, "Build the optimizer as it is to be, and call deepspeed.initialize again."
    if not held:
        raise ZeRORuntimeException("The optimizer has no parameter left to train.")
    if stranger := [param for param in held if param not in support.names]:
        raise ZeRORuntimeException(f"The optimizer has got a parameter of shape {tuple(shape_of(stranger[0]))} that "
                                   f"was not in the model at deepspeed.initialize. Add it to the model. {again}")
    if getattr(zero, "swap_optimizer", False) or getattr(zero, "params_in_nvme_and_cpu", False):
        raise ZeRORuntimeException(f"With offload to NVMe, the parameters that are trained cannot change. {again}")
    if getattr(zero, "offloaded_states", None):
        raise ZeRORuntimeException("Call engine.reload_states() before the parameters that are trained change.")
    for param in held - support.layout.places.keys():
        if is_quantized_partition(getattr(param, "ds_tensor", None)):
            raise ZeRORuntimeException(f"{support.names[param]} was quantized while it was frozen, and cannot be "
                                       "trained. Turn zero_quantized_nontrainable_weights off.")
        if hasattr(param, "ds_gradients"):
            raise ZeRORuntimeException(f"Another engine trains {support.names[param]}. Call its destroy() first.")
