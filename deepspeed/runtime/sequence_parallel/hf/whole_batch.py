# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A model whose caller gives every rank of the group the same whole batch, and knows nothing of slices.

The model's body gets this rank's slice, and its hidden states come out as WholeTensors. So the head and the loss,
whoever wrote them, run as they would on one device.
"""

import functools
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from deepspeed import comm as dist
from deepspeed.comm.store_barrier import StoreBarrier
from deepspeed.runtime.hf_internals import models
from deepspeed.utils.method_patching import MethodPatch
from deepspeed.utils.patching import Patch

from ..context import SliceLayout, gather_sequence
from ..data.batch import own_part
from ..data.inputs import as_padding
from ..data.keys import tokens_of
from ..data.messages import checksum_of, gather_messages
from ..data.replicas import Replicas
from ..data.tags import BatchTag
from ..data.whole_loader import Round, round_of
from ..memory.lazy_logits import lasting_weights, recipe_of
from ..whole.formulas import Source
from ..whole.reductions import has_no_head, through_layer
from ..whole.tensor import Rows, WholeTensor, is_pooled, rows_of
from ..whole.tokens import Tokens
from .fused_heads import on_own_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# What a multimodal body computes from the whole sequence's media, on every rank.
_WHOLE_OUTPUTS = ("image_", "video_", "audio_", "rope_deltas")


@dataclass(eq=False)
class ReplicaRun:
    """What the models of a Trainer or an Accelerator need to know about it.

    Attributes:
        script_counts_labels: there is no Trainer, whose count of labels could be kept from the fillers.
        round: that of the batch at hand.
        in_step: all ranks are in a Trainer's training or prediction step.
        generates_together: all ranks are known to call generate, which a script may do on one alone.
        loss_is_share: the loss is divided by the labels of all replicas, and so is no mean over this one's samples.
        has_count: the script has gathered a count of something since the loader gave an uneven round, or ended.
    """
    replicas: Replicas
    owner: str
    script_counts_labels: bool
    round: Round | None = None
    in_step: bool = False
    generates_together: bool = False
    loss_is_share: bool = False
    has_count: bool = False

    def check_is_whole(self, loss: torch.Tensor) -> None:
        """Raises ValueError unless the ranks of the group have the same loss. A collective, and a host sync."""
        losses = gather_sequence(loss.detach().float().reshape(1), self.replicas.group, 0).cpu()
        if not torch.allclose(losses, losses[0], rtol=8 * torch.finfo(loss.dtype).eps, atol=1e-6, equal_nan=True):
            raise ValueError(
                f"The ranks of a sequence-parallel group have the losses {losses.tolist()} for one batch, under "
                f"{self.owner}. A hook on an inner layer sees only its rank's slice: take the layer's output from "
                "output_hidden_states=True. Nor may a loss depend on the rank.")


class WholeBatchForward:
    """Takes the calls of the models on `path`, which leads from the model to its backbone.

    Args:
        on_slice: runs a part's forward on a slice, given the part, the forward, a BatchTag and the inputs.
        unsliced: calls a function without sequence parallelism.
        lazy_head: gives the block in which the model's head returns lazy logits.
    """

    def __init__(self, run: ReplicaRun, path: list["PreTrainedModel"], on_slice: Callable, unsliced: Callable,
                 lazy_head: Callable) -> None:
        self.run, self._path = run, path
        self._on_slice, self._unsliced, self._lazy_head = on_slice, unsliced, lazy_head
        # The outermost part without a head. A multimodal model's makes masks, and must be on the slice for that.
        self._bodies = [part for part in path[1:] if not part.can_generate()] or path[-1:]
        self._embedding = path[-1].get_input_embeddings() if len(path) > 1 else None
        # Ends with the outermost forward, if one is running.
        self._scope: ExitStack | None = None
        self._is_from_loader = False

    @torch.compiler.disable(recursive=False)
    def __call__(self, part: "PreTrainedModel", forward: Callable, args: tuple, kwargs: dict, inputs: dict) -> Any:
        """`inputs` has `args` and `kwargs` by name."""
        if self._scope is not None:
            return self._body(part, forward, inputs) if part in self._bodies else forward(*args, **kwargs)
        with self._begin(inputs):
            return _with_pooled_values(self(part, forward, args, kwargs, inputs))

    @torch.compiler.disable
    def _begin(self, inputs: dict) -> ExitStack:
        found = round_of(inputs)
        self._is_from_loader = found is not None
        if not self.run.in_step:
            self.run.round = found or self.run.round
            if torch.is_grad_enabled():
                self.run.loss_is_share = inputs.get("num_items_in_batch") is not None
        self._scope = ExitStack()
        self._scope.callback(setattr, self, "_scope", None)
        return self._scope

    @torch.compiler.disable(recursive=False)
    def _body(self, part: "PreTrainedModel", forward: Callable, inputs: dict) -> Any:
        if not self._can_slice(part, inputs):
            return self._unsliced(forward, **inputs)
        tokens, tag, own = self._slice(inputs)
        length = tokens_of(inputs).shape[1]
        with _noise_of_the_whole_sequence(self._embedding, length):
            output = self._as_whole(part, self._on_slice(part, forward, tag, own), tokens, length)
        as_dict = inputs.get("return_dict")
        return output if (
            getattr(part.config, "return_dict", True) if as_dict is None else as_dict) else output.to_tuple()

    @torch.compiler.disable
    def _can_slice(self, part: "PreTrainedModel", inputs: dict) -> bool:
        """Otherwise each rank runs its own inputs whole. A collective, unless this rank may be alone in the call."""
        if (tokens := tokens_of(inputs)) is None:
            raise ValueError(f"Call a sequence-parallel {type(part).__name__} with input_ids or inputs_embeds.")
        if (cache := models.cache_in(inputs)) is not None:
            if getattr(cache, "ds_is_of_a_slice", False):
                raise ValueError("This cache holds one rank's slice of the sequence. Use generate, or pass an empty "
                                 "cache to the first forward, which then runs without sequence parallelism.")
            return False
        trains = torch.is_grad_enabled() and part.training
        if not (trains or self.run.in_step or self._is_from_loader):
            return False
        if not trains:
            # In a step the others may be slow, as with rewards, so there it only warns at first.
            StoreBarrier("A forward on a batch from a sequence-parallel loader", self.run.replicas.group).wait(
                "Call the model on every rank. To run it on one, give it copies of the batch's tensors.",
                fail_if_alone=not self.run.in_step)
        checksum = checksum_of(tokens if tokens.ndim == 2 else tokens[..., 0].float(),
                               *map(inputs.get, ("attention_mask", "position_ids")))
        checksums = gather_messages(checksum, self.run.replicas.group, tokens.device)
        if is_same := all(torch.equal(theirs, checksum) for theirs in checksums):
            is_unnumbered = inputs.get("position_ids") is None and models.numbers_tokens_itself(self._path[-1],
                                                                                                padded=True)
            return trains or not is_unnumbered
        if trains:
            raise ValueError(
                f"The ranks of a sequence-parallel group gave the model different batches, under {self.run.owner}. "
                "Take batches from a loader that accelerator.prepare has returned, and change them alike on all "
                "ranks, or wrap each rank's own loader in engine.shard_loader.")
        return is_same

    @torch.compiler.disable
    def _slice(self, inputs: dict) -> tuple[Tokens, BatchTag, dict]:
        group, mask = self.run.replicas.group, inputs.get("attention_mask")
        rank, size, batch_size = dist.get_rank(group), dist.get_world_size(group), len(tokens_of(inputs))
        pattern = "causal" if models.is_causal(self._path[-1]) else "all"
        is_square = torch.is_tensor(mask) and mask.ndim == 4
        whole = {
            **inputs, "attention_mask": as_padding(inputs["attention_mask"], batch_size, pattern)
        } if is_square else inputs
        own, made = own_part(whole, rank, size)
        length = tokens_of(own).shape[1]
        if is_square:
            # In four dimensions again, since such a mask takes the place of the model's windows.
            square = own["attention_mask"].bool()[:, None, None].expand(-1, 1, length, -1)
            own["attention_mask"] = square.tril() if pattern == "causal" else square
        is_filler = self.run.round is not None and self.run.round.is_filler
        tokens = Tokens(group, SliceLayout(rank, size, length * size), batch_size, is_filler, in_forward=True)
        return tokens, BatchTag(group, own, made), {**own, "return_dict": True}

    @torch.compiler.disable
    def _as_whole(self, part: "PreTrainedModel", output: Any, tokens: Tokens, length: int) -> Any:
        assert self._scope is not None
        self._scope.callback(setattr, tokens, "in_forward", False)
        numbers_BS, own_shape = tokens.numbers(length), (tokens.batch_size, tokens.layout.slice_length)

        def as_whole(key: str, tensor: torch.Tensor) -> torch.Tensor:
            if key.startswith(_WHOLE_OUTPUTS):
                return tensor
            if key == "pooler_output" and not models.is_known_to_be_causal(self._path[-1]):
                # An encoder pools its first token. Every rank keeps its graph, so that all reduce the same gradients.
                return tokens.sum_over_ranks(tensor * (tokens.layout.rank == 0))
            is_flat = tensor.ndim == 2 and len(tensor) == own_shape[0] * own_shape[1]
            if not (is_flat or (tensor.ndim == 3 and tensor.shape[:2] == own_shape)):
                raise ValueError(f"{type(part).__name__} computes {key} from each rank's slice, and it is not one "
                                 "vector for each token. Turn that output off, or train without sequence parallelism.")
            numbers = numbers_BS.flatten() if is_flat else numbers_BS
            rows = Rows(tokens, Source.of(tensor.flatten(0, -2)), numbers, numbers.ndim)
            return rows.values() if key == "router_logits" else WholeTensor.of(rows)

        if (cache := models.cache_in(output)) is not None:
            cache.ds_is_of_a_slice = True
        for key in list(output):
            if output[key] is not cache:
                output[key] = tree_map_only(torch.Tensor, functools.partial(as_whole, key), output[key])
        if isinstance(head := self._path[0].get_output_embeddings(), nn.Module):
            self._scope.enter_context(self._lazy_head())
            self._scope.enter_context(MethodPatch(head, "forward", _head_forward))
        self._scope.enter_context(on_own_tokens())
        return output


@torch.compiler.disable
def _head_forward(forward: Callable, /, *args: Any, **kwargs: object) -> Any:
    rows = rows_of(args[0]) if len(args) == 1 and not kwargs else None
    if rows is None or not has_no_head(rows):
        return forward(*args, **kwargs)

    def head(hidden_nD: torch.Tensor) -> Source:
        logits = forward(hidden_nD[None])
        if (recipe := recipe_of(logits)) is None:
            return Source.of(logits[0])
        weights = lasting_weights(recipe.call, recipe.weights)
        return Source(recipe.hidden_BSD.squeeze(0), recipe.sample[0], recipe.call, tuple(weights))

    return through_layer(rows, head)


@torch.compiler.disable
def _noise_of_the_whole_sequence(embedding: nn.Module | None, length: int) -> ExitStack:
    """NEFTune scales its noise by the length of what is embedded."""
    with ExitStack() as stack:
        if embedding is not None and (alpha := vars(embedding).get("neftune_noise_alpha")) is not None:
            stack.enter_context(Patch(embedding, neftune_noise_alpha=alpha))
            stack.enter_context(
                embedding.register_forward_pre_hook(
                    lambda module, ids: setattr(module, "neftune_noise_alpha",
                                                alpha * (ids[0].shape[1] / length)**0.5)))
        return stack.pop_all()


@torch.compiler.disable
def _with_pooled_values(output: Any) -> Any:
    """These are small, and one rank may then read them alone."""

    def settled(value: object) -> object:
        return rows.values() if (rows := rows_of(value)) is not None and is_pooled(rows) else value

    for key in list(output) if isinstance(output, MutableMapping) else ():
        output[key] = settled(output[key])
    return tuple(map(settled, output)) if type(output) is tuple else output
