# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ZeRO-3's settings that a config with a sequence_parallel block leaves out, fitted to the model's layers.

ZeRO's own are for billions of parameters. With them a rank holds a smaller model whole, and several copies of its
gradient.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from deepspeed.runtime.hf_internals import models
from deepspeed.runtime.zero.hooks import layer_units
from deepspeed.utils.patching import Handles, Patch

if TYPE_CHECKING:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

# In the parameters of the largest layer. None of them is ever raised.
_LIMITS = dict(reduce_bucket_size=1,
               prefetch_bucket_size=1,
               max_live_parameters=3,
               max_reuse_distance=2,
               param_persistence_threshold=1 / 64)


def fit_to_layers(config: "DeepSpeedZeroConfig", root: nn.Module) -> None:
    """Before ZeRO-3 takes the model."""
    sizes = {
        layer: sum(getattr(param, "ds_numel", param.numel()) for param in layer.parameters())
        for layer in models.blocks(root)
    }
    if config.stage != 3 or not any(sizes.values()):
        return
    for key, share in _LIMITS.items():
        if key not in config.model_fields_set:
            setattr(config, key, min(getattr(config, key), int(share * max(sizes.values()))))
    if "contiguous_gradients" not in config.model_fields_set and config.reduce_scatter:
        # The reduce-scatter joins the gradients in a buffer of its own.
        config.contiguous_gradients = False
    # From NVMe, each parameter that is fetched at one time needs one of a few buffers.
    if config.module_granularity_threshold or (config.offload_param and config.offload_param.device == "nvme"):
        return
    for layer, size in sizes.items():
        # So much is gathered ahead in any case.
        if size <= config.prefetch_bucket_size:
            layer_units.mark(layer)


def fuse_steps(optimizer: object) -> Handles:
    """torch's Adam and AdamW use their fused kernel on ZeRO's flat shards, unless the script chose an implementation.

    The others make temporary tensors as large as the shard. The groups, and so checkpoints, stay as they were.
    """
    patches = Handles()

    def before(optimizer: Any, *_: object) -> None:
        patches.remove()
        for group in optimizer.param_groups:
            is_free = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
            if is_free and not torch.is_tensor(group["lr"]) and all(map(_has_fused_kernel, group["params"])):
                patches.add(Patch(group, fused=True).install())
                for param in group["params"]:
                    if "step" in (state := optimizer.state.get(param, {})):
                        state["step"] = state["step"].to(param.device, torch.float32)

    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return patches
    adam: Any = optimizer
    return Handles(adam.register_step_pre_hook(before), adam.register_step_post_hook(lambda *_: patches.remove()))


def _has_fused_kernel(param: torch.Tensor) -> bool:
    return param.dtype == torch.float32 and param.device.type in ("cpu", "cuda")
