# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Where each of ZeRO's optimizers keeps the gradients of an accumulation window, and how to change them there."""

from typing import Any

import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.per_parameter.layouts import Layout, length
from deepspeed.runtime.zero.utils import get_norm_dtype
from deepspeed.utils import groups


class GradientStore:
    """Attributes:
        is_replicated: each rank has whole gradients, and not its pieces.
        stays_local: a backward that does not end the window reduces nothing.
    """
    is_replicated = stays_local = False

    def __init__(self, layout: Layout) -> None:
        self.layout, self.zero = layout, layout.zero

    def scale(self) -> float:
        """What is kept, over the gradient."""
        scaler = self.zero.torch_autocast_gradscaler
        return float(scaler.get_scale() if scaler else self.zero.loss_scale)

    def needs_hook(self) -> bool:
        """Whether `before_accumulation` must be called."""
        return True

    def before_accumulation(self, param: nn.Parameter) -> None:
        """Autograd is about to add to `.grad`, perhaps not for the first time in this backward. A collective."""

    def settle(self) -> None:
        """A collective. Reduce what is still local."""
        raise NotImplementedError

    def copies(self, param: nn.Parameter) -> list[torch.Tensor]:
        """After `settle`: 1-D views of this rank's piece, the current one first."""
        raise NotImplementedError

    def changed(self, param: nn.Parameter) -> None:
        """Call it after writing to all `copies`."""

    def drop_local(self, param: nn.Parameter) -> None:
        """Drop a gradient of which nothing has been reduced."""
        param.grad = None

    def local(self, param: nn.Parameter) -> torch.Tensor | None:
        """A gradient of which nothing has been reduced."""
        raise NotImplementedError

    def set_local(self, param: nn.Parameter, grad: torch.Tensor) -> None:
        raise NotImplementedError

    def emptied(self) -> None:
        """Call it when every gradient has been dropped."""

    def queued(self, param: nn.Parameter) -> None:
        """ZeRO has put `.grad` in a bucket."""

    def reduced(self) -> None:
        """ZeRO has emptied its buckets."""

    def before_backward(self) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def before_step(self) -> None:
        pass


class Stage3Gradients(GradientStore):
    """Each backward adds to a partition. With offload, the last one copies that to the optimizer's side."""

    def needs_hook(self) -> bool:
        zero = self.zero
        return zero.contiguous_gradients and not get_accelerator().resolves_data_dependency()

    def before_accumulation(self, param: nn.Parameter) -> None:
        if self.needs_hook() and param.grad is not None:
            # It is on its way into the bucket.
            get_accelerator().current_stream().wait_stream(self.zero.reduce_and_partition_stream)

    def settle(self) -> None:
        self.zero.independent_gradient_partition_epilogue()

    def _partition(self, param: Any) -> torch.Tensor:
        partition = self.zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition[param.ds_id]
        return partition[:length(self.layout.places[param].span)]

    def copies(self, param: Any) -> list[torch.Tensor]:
        partition = self._partition(param)
        if param.ds_id in self.zero._offload_grad_set_param_ids:
            return [self.zero._get_fp32_grad_state_partition(param, True)[0][:len(partition)].clone(), partition]
        return [partition]

    def changed(self, param: Any) -> None:
        zero = self.zero
        if not length(self.layout.places[param].span):
            return
        zero._offload_boundary_param_ids.add(param.ds_id)
        zero._offload_grad_set_param_ids.discard(param.ds_id)
        if zero.offload_optimizer and param.ds_id in zero._offload_copied_param_ids:
            zero._offload_grad_partitions_at_boundary([param])
        if not get_accelerator().resolves_data_dependency():
            zero.reduce_and_partition_stream.wait_stream(get_accelerator().current_stream())


class Stage12Gradients(GradientStore):
    """The sum is in tensors of the parameters' shapes, in one compact fp32 buffer, or on the host."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.stays_local = not self.zero.partition_gradients
        self._queued: set[nn.Parameter] = set()
        self._numbers = {param: at for params in self.zero.params_in_partition for at, param in enumerate(params)}

    def queued(self, param: nn.Parameter) -> None:
        self._queued.add(param)

    def reduced(self) -> None:
        self._queued.clear()

    def before_backward(self) -> None:
        # No hook does it if every parameter is frozen.
        self.zero.setup_buckets()

    def before_accumulation(self, param: nn.Parameter) -> None:
        # Each reentrant checkpoint runs a backward of its own. .grad may hold the reduced gradient by now.
        if param in self._queued:
            self._reduce()

    def queue_the_rest(self) -> None:
        """A collective. Such as the gradients that only an earlier batch of the window gave."""
        zero = self.zero
        for flat, params in enumerate(zero.bit16_groups):
            for param in params:
                if param not in self._queued and zero.get_gradient_for_reduction(param) is not None:
                    zero.reduce_ready_partitions_and_remove_grads(param, flat)

    def settle(self) -> None:
        was_boundary = self.zero.is_gradient_accumulation_boundary()
        self.zero.set_gradient_accumulation_boundary(True)
        try:
            self._reduce()
        finally:
            self.zero.set_gradient_accumulation_boundary(was_boundary)

    def _reduce(self) -> None:
        zero = self.zero
        zero.setup_buckets()
        self.queue_the_rest()
        zero.independent_gradient_partition_epilogue()
        if zero.use_grad_accum_attribute:
            for flat, params in enumerate(zero.params_in_partition):
                if not (zero.cpu_offload or zero._use_compact_grad_partition_buffer(flat)):
                    zero.all_grad_tensors[flat] = zero.get_all_grad_tensors(params, zero.gradient_accumulation_dtype)
                zero.free_grad_in_param_list(zero.bit16_groups[flat])

    def copies(self, param: nn.Parameter) -> list[torch.Tensor]:
        zero, (flat, at, span) = self.zero, self.layout.places[param]
        if not length(span):
            return [self.layout.masters[flat].new_empty(0, dtype=zero.gradient_accumulation_dtype)]
        zero._wait_for_offload_copies()
        on_host = [self.layout.masters[flat].grad[at]] if zero.cpu_offload else []  # type: ignore[index]
        if zero._use_compact_grad_partition_buffer(flat):
            return [zero._get_compact_grad_partition_buffer(flat).flat_partition[at], *on_host]
        if zero.cpu_offload:
            is_only_there = zero.get_param_id(param) in zero._offload_partition_only_param_ids
            return on_host if is_only_there else [zero._get_cpu_offload_accumulator_slice(param), *on_host]
        if (sums := zero.all_grad_tensors.get(flat)) is not None:
            return [sums[self._numbers[param]].view(-1)[span]]
        parts = [part for part in zero.averaged_gradients[flat] if not hasattr(part, "_zero_padding")]
        return [parts[self._numbers[param]].view(-1)]

    def changed(self, param: nn.Parameter) -> None:
        zero = self.zero
        if zero.cpu_offload and length(self.layout.places[param].span):
            zero._offload_accumulated_param_ids.add(number := zero.get_param_id(param))
            zero.norm_for_param_grads[number] = self.copies(param)[0].to(get_norm_dtype()).norm()

    def drop_local(self, param: Any) -> None:
        param.grad = param.grad_accum = None

    def local(self, param: nn.Parameter) -> torch.Tensor | None:
        return self.zero.get_gradient_for_reduction(param)

    def set_local(self, param: Any, grad: torch.Tensor) -> None:
        # The next forward would clear what an earlier window left, and this with it.
        self.zero.clear_backward_seen_flag()
        if self.zero.use_grad_accum_attribute:
            param.grad_accum = grad.to(self.zero.gradient_accumulation_dtype)
        else:
            param.grad = grad.to(param.dtype)

    def emptied(self) -> None:
        self.zero.local_overflow = False


class ReplicatedGradients(GradientStore):
    """BF16_Optimizer's: whole fp32 sums, which the engine all-reduces at the end of the window."""
    is_replicated = stays_local = True

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._numbers = {param: at for params in layout.params for at, param in enumerate(params)}
        self._scale = 1.0

    def scale(self) -> float:
        return self._scale

    def after_backward(self) -> None:
        self.zero.clear_lp_grads(set_to_none=True)

    def reduced(self) -> None:
        self._scale = 1.0

    def settle(self) -> None:
        self.zero.update_hp_grads()
        self.after_backward()
        for sums, group in zip(self.zero.fp32_groups_gradients_flat, self.layout.process_groups, strict=True):
            dist.all_reduce(sums.div_(dist.get_world_size(group)), group=group)
        # The engine's all-reduce is still to come, and sums over a sequence-parallel group.
        self._scale = 1 / groups._get_sequence_parallel_world_size()

    def before_step(self) -> None:
        if self._scale != 1:
            torch._foreach_div_(self.zero.fp32_groups_gradients_flat, self._scale)
            self._scale = 1.0

    def copies(self, param: nn.Parameter) -> list[torch.Tensor]:
        return [self.zero.fp32_groups_gradients[self.layout.places[param].flat][self._numbers[param]]]

    def changed(self, param: nn.Parameter) -> None:
        self.zero.fp32_groups_has_gradients[self.layout.places[param].flat][self._numbers[param]] = True

    def drop_local(self, param: nn.Parameter) -> None:
        param.grad = None
        self.copies(param)[0].zero_()

    def local(self, param: nn.Parameter) -> torch.Tensor | None:
        return self.copies(param)[0].view(param.shape)

    def set_local(self, param: nn.Parameter, grad: torch.Tensor) -> None:
        self.copies(param)[0].copy_(grad.view(-1))
        self.changed(param)
