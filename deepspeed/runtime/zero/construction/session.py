# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What one zero.Init does, beyond sharding each module, while it is the outermost `with` block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.zero.construction import constructors, exact_ranges
from deepspeed.runtime.zero.editing import sharded_module
from deepspeed.runtime.zero.loading.pretrained import PretrainedLoader
from deepspeed.runtime.zero.meta.meta_parameters import MetaModules
from deepspeed.runtime.zero.sharding import working_set
from deepspeed.runtime.zero.utils import is_zero_param


class InitSession:
    """
    Args:
        init: the zero.Init.
        dtype_is_open: it was given no dtype and no config, so the dtype is from_pretrained's to choose.
    """

    def __init__(self, init: Any, dtype_is_auto: bool) -> None:
        self._init = init
        self.meta_modules = MetaModules(init)
        self.loader = PretrainedLoader(init, self, dtype_is_auto)
        self._scope = ExitStack()
        self._replaced: dict[type, Any] = {}
        self._working_set: working_set.WorkingSet | None = None
        self._late: list[tuple[nn.Module, str]] = []
        self._depth = 0
        self._built = WeakIdKeyDictionary()

    def enter(self) -> None:
        self.barrier = StoreBarrier("zero.Init", self._init.ds_process_group)
        self._linear = torch.nn.functional.linear
        self.resume()

    def resume(self) -> None:
        with ExitStack() as scope:
            self._working_set = scope.enter_context(working_set.activate(self._init.ds_process_group))
            scope.enter_context(nn.modules.module.register_module_parameter_registration_hook(self._note_parameter))
            self.loader.enter_block(scope)
            self._scope = scope.pop_all()

    def exit(self, *error: Any) -> None:
        try:
            if error[0] is None:
                with self._scope:
                    self._finish()
                return
            self.barrier.report_failure(error[1])
            # It otherwise outlives the block, for the engine.
            torch.nn.functional.linear = self._linear
            self._scope.__exit__(*error)
        finally:
            self._working_set, self._late = None, []
            self.meta_modules.forget()

    def replace(self, owner: type, name: str, value: Any) -> None:
        """Until put_back(), which also lets an inherited attribute be inherited again."""
        self._replaced[owner] = mock.patch.object(owner, name, value)
        self._replaced[owner].__enter__()

    def put_back(self, owner: type) -> None:
        self._replaced.pop(owner).__exit__(None, None, None)

    @contextmanager
    def switched(self, on: bool) -> Iterator[None]:
        """Whether modules are sharded, and constructors changed. It is quicker than patching every class anew."""
        self._switch(on)
        try:
            yield
        finally:
            self._switch(not on)

    def _switch(self, on: bool) -> None:
        init = self._init
        init.patched = on
        if init.tensor_overrides:
            init._add_tensor_creation_wrappers() if on else init._remove_tensor_creation_wrappers()

    def suspend(self) -> None:
        """For deepspeed.initialize inside the block, until resume()."""
        with self._scope:
            self._finish()
        self._working_set = None

    @contextmanager
    def constructing(self, module: nn.Module) -> Iterator[None]:
        """Around the constructor of `module`."""
        first_id = type(self._init).param_id
        ranges = constructors.exact_ranges
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
        self._shard_late_parameters()
        with working_set.paused():
            constructors.round_constants(module)
            exact_ranges.adapt_layers(module, constructors.exact_ranges > ranges)
            self._init._post_init_method(module)
            self.meta_modules.add(module)
        sharded_module.install_hooks(module)
        self._built[module] = True
        # A module without parameters, such as a loss, may be built on one rank alone.
        if self._working_set and not self._depth and type(self._init).param_id != first_id:
            self._working_set.reshard()

    def _finish(self) -> None:
        self._shard_late_parameters()
        self.meta_modules.shard()

    def _note_parameter(self, module: nn.Module, name: str, _param: Any) -> None:
        """One that is given to a finished module is sharded a little later: accelerate may yet rebuild it."""
        if sharded_module.has_hooks(module) or module in self._built:
            self._shard_late_parameters()
            self._late.append((module, name))

    def _shard_late_parameters(self) -> None:
        late, self._late = self._late, []
        for module, name in late:
            param = module._parameters.get(name)
            if param is not None and not (is_zero_param(param) or param.is_meta):
                self._init._convert_to_zero_parameters([param], apply_init_dtype=True)
                sharded_module.install_hooks(module)
