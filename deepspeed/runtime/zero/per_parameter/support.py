# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What the engine and ZeRO's optimizers call, so that the script's optimizer behaves as in plain PyTorch."""

import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed.checkpoint.universal_states import load_parameter_states
from deepspeed.comm.store_barrier import wait_for_all
from deepspeed.runtime.rollback import undo_on_failure
from deepspeed.runtime.utils import is_optimized_parameter
from deepspeed.runtime.zero.per_parameter import gradient_stores, layouts, rebuild, saved_state
from deepspeed.runtime.zero.per_parameter.edited_weights import EditedWeights
from deepspeed.runtime.zero.per_parameter.flat_steps import FlatSteps
from deepspeed.runtime.zero.per_parameter.gradients import GradientWindow
from deepspeed.runtime.zero.per_parameter.groups import Groups
from deepspeed.runtime.zero.per_parameter.optimizer_kinds import KEY, Kind, kind_of, parts_of, why_not_by_tensor
from deepspeed.runtime.zero.per_parameter.own_methods import OwnMethods
from deepspeed.runtime.zero.per_parameter.states import States
from deepspeed.runtime.zero.per_parameter.steps import CarriedState, Steps
from deepspeed.runtime.zero.per_parameter.whole_steps import WholeSteps
from deepspeed.runtime.zero.utils import ZeRORuntimeException
from deepspeed.utils.patching import Handles

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine

# On an optimizer whose engine has ended, for the next one.
_CARRIED = "_ds_carried_state"


class PerParameter:
    """Make it before ZeRO takes the optimizer, and then call `attach`. It leaves only the groups that ZeRO is to see.

    Raises:
        ZeRORuntimeException: the optimizer cannot be stepped rightly in this engine.
    """
    layout: layouts.Layout
    gradients: GradientWindow
    steps: Steps
    # Stage 3 sees each write as it happens.
    edits: EditedWeights | None = None

    def __init__(self, engine: "DeepSpeedEngine", optimizer: Any) -> None:
        self.optimizer, self.groups, self.names = optimizer, Groups(optimizer), engine.param_names
        self.stage, self._unsupported = int(engine.zero_optimization_stage()), _unsupported_feature(engine)
        self._engine, self._steps_taken = weakref.ref(engine), 0
        self._used: set[nn.Parameter] = set()
        self._patches, self._is_retired, self._was_replaced = Handles(), False, False
        self.waiting_state: dict[nn.Parameter, dict] = {}
        if self.stage:
            self.kind = kind_of(optimizer, engine._config.zero_config.elementwise_optimizer)
            if self.kind is Kind.WHOLE_TENSORS:
                self._check_whole_tensors(engine)
        for earlier in _earlier_holders(optimizer):
            earlier.retire()
            earlier._was_replaced = True
        self.offer_groups()
        undo_on_failure(self.groups.show)

    def _check_whole_tensors(self, engine: "DeepSpeedEngine") -> None:
        offload = engine.zero_offload_optimizer()
        is_split = offload is not None and offload.device != "none" and (offload.device == "nvme" or offload.ratio < 1)
        feature = self._unsupported or ("an optimizer on NVMe or partly offloaded" if is_split else None)
        reason = (f"is not known to treat each element by itself, and cannot be given whole tensors with {feature}. "
                  "Remove that" if feature else why_not_by_tensor(self.optimizer))
        if reason:
            raise ZeRORuntimeException(f'{type(self.optimizer).__name__} {reason}. If it is right on flat shards of '
                                       f'the parameters, set "{KEY}" to true.')

    def offer_groups(self) -> None:
        """Before each run of the ZeRO optimizer's constructor."""
        # What belongs to earlier buffers. A CarriedState holds it for as long as it is needed.
        params = {*self.every_parameter(), *self.names}
        for state in (vars(part).get("state", {}) for part in parts_of(self.optimizer)):
            for key in [key for key in state if torch.is_tensor(key) and key not in params]:
                del state[key]
        # Stage 3's checkpoints have always had the groups in which all is frozen.
        self.groups.offer(lambda params: any(map(is_optimized_parameter, params))
                          if self.stage in (1, 2) else bool(params))

    def attach(self, zero: Any) -> None:
        """A collective. `zero` is the engine's optimizer, which may be none of ZeRO's."""
        if not self.stage or self._unsupported:
            return
        self.zero = zero
        carried = vars(self.optimizer).pop(_CARRIED, {})
        self.take_layout(carried | self._take_plain_state())
        self._patches.add(
            OwnMethods(self, lambda: (self._steps_taken, getattr(self._engine(), "micro_steps", 0))).install())

    def _take_plain_state(self) -> dict[nn.Parameter, CarriedState]:
        """What the constructor, load_state_dict or earlier steps have put under the model's own parameters."""
        state, carried = vars(self.optimizer).get("state", {}), {}
        for param in [param for param in state if param in self.names]:
            entries = state.pop(param)
            # Adagrad's constructor makes it, and ZeRO has made it anew.
            if entries and not (isinstance(self.optimizer, torch.optim.Adagrad) and entries["step"] == 0):
                carried[param] = CarriedState(dict(entries))
        return carried

    def take_layout(self, carried: dict[nn.Parameter, CarriedState]) -> None:
        """After each run of the ZeRO optimizer's constructor."""
        zero = self.zero
        if zero.optimizer is not self.optimizer:
            # ZeRO makes a new Adagrad, for its state.
            self.optimizer.state, zero.optimizer = zero.optimizer.state, self.optimizer
        store: type[gradient_stores.GradientStore]
        if self.stage == 3:
            self.layout, store = layouts.PartitionedParameters(zero), gradient_stores.Stage3Gradients
        else:
            self.layout, store = layouts.PartitionedGroups(zero), gradient_stores.Stage12Gradients
            store = gradient_stores.ReplicatedGradients if hasattr(zero, "bf16_groups") else store
            self.edits = EditedWeights(self.layout)
        self.gradients = GradientWindow(store(self.layout), self.names, self._plain_divisor)
        self.choose_steps(self.kind)
        carried |= {param: CarriedState(entries) for param, entries in self.waiting_state.items() if entries}
        self.steps.put_in(carried)
        self.waiting_state.clear()
        self.waiting_state.update(
            (param, one.entries) for param, one in carried.items() if one.span is None and one.owner is None)
        self.groups.show()
        self.members = self.groups.members()
        self._frozen = [param for param in self.every_parameter() if param not in self.layout.places]
        zero.per_parameter = self

    def _plain_divisor(self) -> int:
        return 1 if (engine := self._engine()) is None else engine._divisor_of_backward()

    def choose_steps(self, kind: Kind) -> None:
        self.kind = kind
        self.steps = (WholeSteps(self.layout, self.names, self.groups) if kind is Kind.WHOLE_TENSORS else FlatSteps(
            self.layout, self.names, is_quantized=kind is Kind.QUANTIZED))
        self.gradients.whole_steps = self.steps if kind is Kind.WHOLE_TENSORS else None
        self.wrap_state()

    def wrap_state(self) -> None:
        if (state := vars(self.optimizer).get("state")) is not None:
            self._state = States(self.steps, dict(state), self.waiting_state)
            for part in parts_of(self.optimizer):
                if vars(part).get("state") is state:
                    part.state = self._state

    def every_parameter(self) -> list[nn.Parameter]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def follow_changes(self, held: Collection[nn.Parameter] | None = None) -> None:
        """If the script has changed the groups or unfrozen a parameter, lay the buffers out anew: a collective.

        Args:
            held: the parameters that the buffers are to hold, frozen or not.
        """
        if self._is_retired or self.groups.is_hidden():
            return
        if (state := vars(self.optimizer).get("state")) is not None and state is not self._state:
            carried = self._take_plain_state()
            if not self.optimizer.state:
                self.steps.reset()
            self.wrap_state()
            self.steps.put_in(carried)
        if held is None:
            with torch._C.DisableTorchFunctionSubclass():
                if self.groups.members() == self.members and not any(map(is_optimized_parameter, self._frozen)):
                    return
            held = [
                param for param in self.every_parameter()
                if param in self.layout.places or is_optimized_parameter(param)
            ]
        elif self.groups.members() == self.members and set(held) == self.layout.places.keys():
            return
        wait_for_all("optimizer groups", self.zero.dp_process_group, "A change to the optimizer's parameters",
                     "Add groups and unfreeze parameters alike on every rank.")
        self.keep_edits()
        rebuild.rebuild(self, set(held))

    def keep_edits(self, replaced: bool = True) -> None:
        if self.edits is not None and not self._is_retired:
            self.edits.carry_over(replaced)

    def weights_were_written(self) -> None:
        """By ZeRO or by a load, which have seen to the fp32 copy."""
        if self.edits is not None:
            self.edits.note()

    def hold_as_saved(self, shapes: list[dict] | None) -> None:
        """Before a load: the run that saved may have unfrozen parameters that are frozen now, or frozen others."""
        by_name = {self.names.get(param): param for param in self.every_parameter()}
        names = {name for group in shapes or () for name in group}
        self.follow_changes([by_name[name] for name in names] if names and by_name.keys() >= names and all(
            name in names or not is_optimized_parameter(param) for name, param in by_name.items()) else None)

    def retire(self) -> None:
        """A newer engine takes the parameters or the optimizer. No collective."""
        if self._is_retired:
            return
        self._is_retired = True
        self.groups.show()
        self.gradients.remove()
        self._patches.remove()
        for hook in self.zero._grad_acc_hooks:
            hook.remove()
        if self.kind is not Kind.QUANTIZED and not getattr(self.zero, "swap_optimizer", False):
            vars(self.optimizer)[_CARRIED] = self.steps.export()
        if "state" in vars(self.optimizer):
            self.optimizer.state = defaultdict(dict, {**self.optimizer.state, **self.waiting_state})

    def check_is_current(self) -> None:
        if self._was_replaced:
            raise ZeRORuntimeException("A later deepspeed.initialize has taken over this engine's parameters. Train "
                                       "and save with the newer engine.")

    def check_can_train(self) -> None:
        self.check_is_current()
        if self._is_retired:
            raise ZeRORuntimeException("This engine has been destroyed. Call deepspeed.initialize again to train.")

    # In place of the methods of ZeRO's optimizer, which are passed first.

    def on_flat_groups(self, method: Callable, *args: object, **kwargs: object) -> Any:
        with self.groups.hidden():
            return method(*args, **kwargs)

    def reduce(self, method: Callable) -> None:
        self.on_flat_groups(method)
        self.gradients.reduced()

    def destroy(self, method: Callable) -> None:
        self.on_flat_groups(method)
        self.retire()

    def zero_grad(self, method: Callable, set_to_none: bool = True) -> None:
        if self.groups.is_hidden() or self._is_retired:
            return method(set_to_none)
        present = [param for param in self.layout.places if param in self.gradients.present]
        self.gradients.drop(present)
        method(set_to_none)
        for param in () if set_to_none else present:
            self.gradients.write(param, torch.zeros(()), replaces=True)

    def step(self, method: Callable, *args: object, **kwargs: object) -> Any:
        self.check_can_train()
        self._steps_taken += 1
        self.follow_changes()
        self.keep_edits()
        with self.groups.hidden():
            self._used = self.gradients.before_step()
            try:
                return method(*args, **kwargs)
            finally:
                self.gradients.after_step()
                self.weights_were_written()

    def is_usual(self, flat: int) -> bool:
        return self.steps.is_usual(flat, self._used)

    def stepped(self, *flats: int) -> bool:
        """Step these buffers, unless ZeRO's own step of each is right. Returns whether it has."""
        if all(self.is_usual(flat) for flat in flats):
            return False
        for flat in flats:
            self.steps.step(flat, self._used)
        return True

    def state_dict(self, method: Callable) -> dict:
        self.check_is_current()
        self.keep_edits(replaced=False)
        return saved_state.save(self, functools.partial(self.on_flat_groups, method))

    def load_state_dict(self, method: Callable, *args: object, **kwargs: object) -> None:
        self.check_is_current()
        given = inspect.signature(method).bind(*args, **kwargs).arguments
        if not given.get("load_optimizer_states", True):
            return self.on_flat_groups(method, *args, **kwargs)
        if folder := given.get("checkpoint_folder"):
            saved = load_parameter_states(folder)
        else:
            of_ranks = given["state_dict_list"]
            saved = of_ranks[min(dist.get_rank(self.zero.dp_process_group), len(of_ranks) - 1)]
        saved_state.load(self, saved, functools.partial(method, *args, **kwargs))


def _earlier_holders(optimizer: Any) -> set[PerParameter]:
    params = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
    return {param.ds_gradients.layout.zero.per_parameter for param in params if hasattr(param, "ds_gradients")}


def _unsupported_feature(engine: "DeepSpeedEngine") -> str | None:
    """These have steps or gradient paths of their own."""
    from deepspeed.runtime.reflow.engine import reflow_enabled

    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "DeepCompile": engine.is_deepcompile_enabled(),
        "ZenFlow": engine.zenflow,
        "SuperOffload": engine.super_offload(),
        "Reflow": reflow_enabled(engine)
    }
    return next((name for name, is_on in features.items() if is_on), None)
