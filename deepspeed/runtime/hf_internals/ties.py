# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Which weights from_pretrained ties, so that a checkpoint needs only one of them."""

from typing import TYPE_CHECKING

from .names import is_pretrained_model, is_version_4

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def tied_weights(model: "PreTrainedModel") -> dict[str, str]:
    """The name of each weight that is tied, with the name of the one that it is tied to."""
    if not (is_pretrained_model(model) and is_version_4()):
        return getattr(model, "all_tied_weights_keys", None) or {}
    # Its _tied_weights_keys lists what may be tied, whatever the config says.
    head = model.get_output_embeddings()
    if head is None or not getattr(model.config.get_text_config(decoder=True), "tie_word_embeddings", True):
        return {}
    weight_of = {module: f"{name}.weight".replace("_orig_mod.", "") for name, module in model.named_modules()}
    embeddings = model.get_input_embeddings()
    return {
        weight_of[head]: weight_of[embeddings]
    } if head is not embeddings and {head, embeddings} <= weight_of.keys() else {}
