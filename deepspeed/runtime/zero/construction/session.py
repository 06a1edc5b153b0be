# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What one zero.Init does, beyond sharding each module, while it is the outermost `with` block."""

from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.inference.quantization.utils import WEIGHT_QUANTIZATION_LAYERS
from deepspeed.runtime.zero.construction.fp32_constants import Fp32Constants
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
        self.fp32_constants = Fp32Constants()
        self._scope = ExitStack()
        self._patches: dict[type, Patch] = {}
        self._working_set: working_set.WorkingSet | None = None
        # Parameters that were given to a finished module, as (module, name).
        self._late: list[tuple[nn.Module, str]] = []
        # For each constructor that is running, the count of fp32 aranges when it began.
        self._arange_counts: list[int] = []
        self._built = WeakIdKeyDictionary()

    def __enter__(self) -> None:
        """Has the zero.Init patch torch. If that fails, nothing stays patched."""
        self._barrier = StoreBarrier("zero.Init", self._init.ds_process_group)
        self._lasting_patches = _save_lasting_attributes(quantizes=bool(self._init.quantized_initialization))
        try:
            self.resume()
            self._init.patch_init_and_builtins()
        except BaseException as error:
            self._init.patched = True
            self._init.unpatch_init_and_builtins()
            self._abort(error)
            raise

    def __exit__(self, _kind: type[BaseException] | None, error: BaseException | None,
                 _traceback: TracebackType | None) -> None:
        if error is not None:
            return self._abort(error)
        try:
            self.suspend()
        except BaseException as late_error:
            self._abort(late_error)
            raise

    def _abort(self, error: BaseException) -> None:
        self._barrier.report_failure(error)
        for patch in self._lasting_patches:
            patch.remove()
        self._working_set, self._late = None, []
        self._scope.__exit__(type(error), error, error.__traceback__)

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
            self.loader.on_resume(scope, self._barrier)
            self._scope = scope.pop_all()

    def patch(self, owner: type, **values: object) -> None:
        """Replace attributes of a class until unpatch(owner)."""
        self._patches[owner] = Patch(owner, **values).install()

    def unpatch(self, owner: type) -> None:
        """Undo patch(owner), if it has been called."""
        if owner in self._patches:
            self._patches.pop(owner).remove()

    def track_constructor(self, construct: Callable[..., None]) -> Callable[..., None]:
        """Decorates zero.Init's wrapper of a constructor, to finish each module that the wrapper has sharded."""

        def tracked(module: nn.Module, *args: object, **kwargs: object) -> None:
            is_base_class = hasattr(module, "_ds_child_entered")
            if is_base_class or not self._init.patched:
                return construct(module, *args, **kwargs)
            first_id = type(self._init).param_id
            self._arange_counts.append(self.fp32_constants.arange_count)
            try:
                construct(module, *args, **kwargs)
            finally:
                self._arange_counts.pop()
            sharded_module.install_hooks(module)
            self._built[module] = True
            # A module without parameters, such as a loss, may be built on one rank alone.
            if self._working_set and not self._arange_counts and type(self._init).param_id != first_id:
                self._working_set.reshard()

        return tracked

    def before_sharding(self, module: nn.Module) -> None:
        """Call when the constructor of `module` has returned. A collective if it gave a child a new parameter."""
        self._shard_late_parameters()
        with working_set.paused():
            self.fp32_constants.finish_module(module, self._arange_counts[-1])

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


def _save_lasting_attributes(quantizes: bool) -> list[Patch]:
    """zero.Init replaces these for the engine, and leaves them so. Removing the patches brings today's back."""
    functional = nn.functional
    patches = [Patch(functional, linear=functional.linear, embedding=functional.embedding)]
    for layer in WEIGHT_QUANTIZATION_LAYERS if quantizes else ():
        patches.append(Patch(layer, _load_from_state_dict=layer._load_from_state_dict))
    return [patch.install() for patch in patches]
