# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes a transformers model that is called with one rank's slice act as it does on the whole sequence."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from deepspeed import comm as dist
from deepspeed.runtime import hf_internals

from .loss import IGNORE_INDEX, SumOfShares, sequence_parallel_loss
from .loss_graph import mark_beside


class UlyssesModelHooks:
    """Hooks on each model in `root` whose attention goes through Ulysses."""

    def __init__(self, root: nn.Module) -> None:
        self._undo: list[Callable[[], None]] = []
        for entry, model in hf_internals.outermost_models(root):
            ulysses = getattr(hf_internals.attention_function(model), "ulysses", None)
            if ulysses is None:
                continue
            hooks = _SliceHooks(ulysses, hf_internals.predicts_next_token(model))
            self._undo.append(entry.register_forward_pre_hook(hooks.before, with_kwargs=True).remove)
            self._undo.append(entry.register_forward_hook(hooks.after, with_kwargs=True).remove)
            if hooks.shifts_labels:
                self._undo.append(hf_internals.wrap_loss_function(model, _ShardLoss))

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()


@dataclass
class _Shifted:
    """Rides on labels that the hooks shifted, from before the forward to after it."""
    taken: bool = False


def _shifted(labels: Any) -> _Shifted | None:
    return getattr(labels, "ds_shifted", None)


class _SliceHooks:

    def __init__(self, ulysses: Any, shifts_labels: bool) -> None:
        self._ulysses = ulysses
        self.shifts_labels = shifts_labels

    def __deepcopy__(self, memo: dict) -> "_SliceHooks":
        # A process group cannot be copied, and there is no state here to keep apart.
        return self

    def before(self, module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        """Supply global positions, and labels shifted across the slices' borders, unless the caller did."""
        if self._ulysses.disable_in_eval and not module.training:
            return None
        names = _positional_names(module)[:len(args)] if args else []
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        tokens = given["input_ids"] if given.get("input_ids") is not None else given.get("inputs_embeds")
        labels = given.get("labels") if self.shifts_labels and given.get("shift_labels") is None else None
        if tokens is None or (labels is None and given.get("position_ids") is not None):
            return None

        self._check_slices(tokens, labels)
        if given.get("position_ids") is None:
            start = self._ulysses.sp_rank * tokens.shape[1]
            given["position_ids"] = torch.arange(start, start + tokens.shape[1], device=tokens.device)[None]
        if labels is not None:
            given["labels"] = given["shift_labels"] = self._shift(labels.to(tokens.device))
        return tuple(given.pop(name) for name in names) + args[len(names):], given

    def after(self, module: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
        """Turn the slice's loss into the whole sequence's, where `before` shifted the labels."""
        labels = kwargs.get("shift_labels")
        shifted = _shifted(labels)
        if labels is None or shifted is None:
            return None
        del labels.ds_shifted
        is_mapping = isinstance(output, Mapping)
        loss = output["loss"] if is_mapping else output[0]
        has_logits = output.get("logits") is not None if is_mapping else len(output) > 1
        # Fused kernels bypass loss_function too, but they read shift_labels and return no logits.
        if not shifted.taken and has_logits:
            raise RuntimeError(f"{type(module).__name__} did not compute its loss with a loss_function that takes "
                               "shift_labels and was set before deepspeed.initialize, so its labels cannot be shifted "
                               "across slices. Call it without labels, compute the loss from its logits, and pass "
                               "that to deepspeed.sequence_parallel_loss.")
        group = self._ulysses.process_group
        if kwargs.get("num_items_in_batch") is None:
            loss = sequence_parallel_loss(loss, labels, group)
        else:
            loss = SumOfShares.apply(loss.float(), group)
        mark_beside(loss, output.get('logits') if is_mapping else output[1] if has_logits else None)
        if not is_mapping:
            return (loss, *output[1:])
        output["loss"] = loss
        return output

    def _check_slices(self, tokens: torch.Tensor, labels: torch.Tensor | None) -> None:
        """One host sync per forward, the price of an error on every rank instead of a hang in attention."""
        labels_fit = labels is None or labels.shape == tokens.shape[:2]
        mine = torch.tensor([*tokens.shape[:2], labels is not None, labels_fit], device=tokens.device)
        slices = self._gather(mine).tolist()
        if any(row != slices[0] or not row[3] for row in slices):
            described = "; ".join(f"rank {rank}: {batch} x {length} tokens, "
                                  f"{'no labels' if not labelled else 'labels' if fit else 'labels of another shape'}"
                                  for rank, (batch, length, labelled, fit) in enumerate(slices))
            raise ValueError(f"Sequence-parallel ranks need slices of one shape, with labels to match ({described}). "
                             f"Pad the sequence to a multiple of {len(slices)} tokens, and its labels with "
                             f"{IGNORE_INDEX}, before slicing both.")

    def _shift(self, labels_BS: torch.Tensor) -> torch.Tensor:
        """A slice's last token predicts the next slice's first."""
        firsts_RB = self._gather(labels_BS[:, 0].long())
        following_RB = torch.cat((firsts_RB[1:], torch.full_like(firsts_RB[:1], IGNORE_INDEX)))
        shifted_BS: Any = torch.cat((labels_BS[:, 1:], following_RB[self._ulysses.sp_rank, :, None]), dim=1)
        shifted_BS.ds_shifted = _Shifted()
        return shifted_BS

    def _gather(self, row: torch.Tensor) -> torch.Tensor:
        rows = row.new_empty(self._ulysses.world_size * len(row))
        dist.all_gather_into_tensor(rows, row.contiguous(), group=self._ulysses.process_group)
        return rows.view(-1, len(row))


class _ShardLoss:
    """A model's loss_function, giving 0 for a shard with no labels where a mean gives NaN."""

    def __init__(self, loss_function: Callable) -> None:
        self.__wrapped__ = loss_function
        self._takes_shift_labels = "shift_labels" in inspect.signature(loss_function).parameters

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        labels = args[1] if len(args) > 1 else kwargs.get("labels")
        # Some models pass on labels but drop shift_labels.
        if (shifted := _shifted(labels)) and self._takes_shift_labels:
            shifted.taken = True
            kwargs["shift_labels"] = labels
        loss = self.__wrapped__(*args, **kwargs)
        counted = kwargs.get("shift_labels")
        if counted is None and torch.is_tensor(labels):
            counted = labels[..., 1:]
        if counted is None or not (self._takes_shift_labels and torch.is_tensor(loss)):
            return loss
        labelled = (counted != kwargs.get("ignore_index", IGNORE_INDEX)).any()
        return torch.where(labelled.to(loss.device), loss, 0.0)


def _positional_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
