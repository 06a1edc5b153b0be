# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What one zero.Init does, beyond sharding each module, while it is the outermost `with` block."""

from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.zero.construction import constructors, exact_ranges
from deepspeed.runtime.zero.editing import sharded_module
from deepspeed.runtime.zero.loading.pretrained import PretrainedLoader
from deepspeed.runtime.zero.sharding import working_set
from deepspeed.utils.patching import Patch

if TYPE_CHECKING:
    from deepspeed.runtime.zero import Init


class InitSession:
    """A context that all ranks of the zero.Init's group enter and leave together.

    Args:
        dtype_is_auto: `init` was given no dtype and no config, so the dtype is from_pretrained's to choose.
    """

    def __init__(self, init: "Init", dtype_is_auto: bool) -> None:
        self._init = init
        self.loader = PretrainedLoader(init, dtype_is_auto)
        self._scope = ExitStack()
        self._patches: dict[type, Patch] = {}
        self._working_set: working_set.WorkingSet | None = None
        # Parameters that were given to a finished module, as (module, name).
        self._late: list[tuple[nn.Module, str]] = []
        # For each constructor that is running, how many exact ranges had been made when it began.
        self._ranges_before: list[int] = []
        self._built = WeakIdKeyDictionary()

    def __enter__(self) -> None:
        self._barrier = StoreBarrier("zero.Init", self._init.ds_process_group)
        self._linear = nn.functional.linear
        self.resume()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None,
                 traceback: TracebackType | None) -> None:
        try:
            if error is None:
                return self.suspend()
            self._barrier.report_failure(error)
            # It otherwise outlives the block, for the engine.
            nn.functional.linear = self._linear
            self._scope.__exit__(kind, error, traceback)
        finally:
            self._working_set, self._late = None, []

    def suspend(self) -> None:
        """A collective. Shards what is still whole, and gathers no more until resume(), as for an engine's set-up."""
        with self._scope:
            self._shard_late_parameters()
        self._working_set = None

    def resume(self) -> None:
        """Gather parameters when they are touched, and shard those that are given to finished modules."""
        with ExitStack() as scope:
            self._working_set = scope.enter_context(working_set.activate(self._init.ds_process_group))
            scope.enter_context(nn.modules.module.register_module_parameter_registration_hook(self._note_parameter))
            self.loader.enter_block(scope, self._barrier)
            self._scope = scope.pop_all()

    def patch(self, owner: type, **values: object) -> None:
        """Replace attributes of a class until unpatch(owner)."""
        self._patches[owner] = Patch(owner, **values).install()

    def unpatch(self, owner: type) -> None:
        """Undo patch(owner)."""
        self._patches.pop(owner).remove()

    def track_constructor(self, construct: Callable[..., None]) -> Callable[..., None]:
        """Decorates zero.Init's wrapper of a constructor, to finish each module that the wrapper has sharded."""

        def tracked(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            is_base_class = hasattr(module, "_ds_child_entered")
            if is_base_class or not self._init.patched:
                return construct(module, *args, **kwargs)
            first_id = type(self._init).param_id
            self._ranges_before.append(constructors.exact_ranges)
            try:
                construct(module, *args, **kwargs)
            finally:
                self._ranges_before.pop()
            sharded_module.install_hooks(module)
            self._built[module] = True
            # A module without parameters, such as a loss, may be built on one rank alone.
            if self._working_set and not self._ranges_before and type(self._init).param_id != first_id:
                self._working_set.reshard()

        return tracked

    def before_sharding(self, module: nn.Module) -> None:
        """Call when the constructor of `module` has returned. A collective if it gave a child a new parameter."""
        self._shard_late_parameters()
        with working_set.paused():
            constructors.round_constants(module)
            exact_ranges.adapt_layers(module, constructors.exact_ranges > self._ranges_before[-1])

    def _note_parameter(self, module: nn.Module, name: str, _param: nn.Parameter | None) -> None:
        """One that is given to a finished module is sharded a little later: accelerate may yet rebuild it."""
        if sharded_module.has_hooks(module) or module in self._built:
            self._shard_late_parameters()
            self._late.append((module, name))

    def _shard_late_parameters(self) -> None:
        late, self._late = self._late, []
        for module, name in late:
            if (param := module._parameters.get(name)) is not None and not param.is_meta:
                self._init._convert_to_zero_parameters([param], apply_init_dtype=True)
                sharded_module.install_hooks(module)
