# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Records that an engine runs a model, which changes how the model is loaded, copied and resized."""

from typing import TYPE_CHECKING

import torch

from deepspeed import comm as dist
from deepspeed.runtime.zero.editing import copies, sharded_module
from deepspeed.runtime.zero.sharding.zero_parameter import EngineRef, zero_parameters

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


class EngineOwnership:
    """Marks a model as an engine's until remove(). Making one is a collective if the model is sharded.

    Args:
        trains: the engine has an optimizer, which a resized embedding would not be in.

    Raises:
        RuntimeError: load_state_dict was called on only some ranks.
    """

    def __init__(self, engine: "DeepSpeedEngine", trains: bool) -> None:
        root = engine.module
        self._modules = list(root.modules())
        self._params = zero_parameters(root)
        self._engine = EngineRef(engine)
        if trains or self._params:
            sharded_module.owned_by_engines.update(self._modules)
            for module in self._modules:
                sharded_module.guard_resizing(module)
        if not self._params:
            return
        _check_loaded_on_all_ranks(engine)
        sharded_module.install_hooks(root)
        copies.leave_engine_out_of_copies(root)
        for param in self._params:
            param.ds_engine = self._engine
            param.ds_enable_sanity_checks |= engine.is_sanity_checks_enabled()
        for module in self._modules:
            sharded_module.stop_explaining_forward_errors(module)

    def remove(self) -> None:
        """Leave the model as one that has no engine. No collective."""
        # A newer engine may have the model by now.
        if any(getattr(param, "ds_engine", None) is not self._engine for param in self._params):
            return
        for param in self._params:
            del param.ds_engine
        for module in self._modules:
            sharded_module.owned_by_engines.discard(module)
            if self._params and sharded_module.has_hooks(module):
                sharded_module.explain_forward_errors(module)


def _check_loaded_on_all_ranks(engine: "DeepSpeedEngine") -> None:
    """Before there is an engine ranks may load in turns, to spare host memory, so they are compared only now."""
    params = dict(engine.module.named_parameters())
    counts = torch.tensor([vars(param).pop("ds_loads", 0) for param in params.values()], device=engine.device)
    extremes = torch.stack([counts, -counts])
    dist.all_reduce(extremes, op=dist.ReduceOp.MAX, group=engine.seq_data_parallel_group)
    if uneven := [name for name, gap in zip(params, extremes.sum(0).tolist(), strict=True) if gap]:
        raise RuntimeError(f"{uneven[0]} was loaded on only some ranks. {sharded_module.LOAD_ON_EVERY_RANK}")
