# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Attention over a sequence that is split across ranks.

A strategy moves tokens between the ranks. A kernel then computes attention, with the documents, padding and window of
the whole sequence. Shapes: H heads in all, h heads on this rank, D the head size.
"""

from .gathered_keys import AutoAttention, GatheredKeysAttention
from .strategy import AttentionKernel, AttentionStrategy, HeadSelection, register_attention_strategy
from .ulysses import UlyssesAttention

__all__ = [
    "AttentionKernel", "AttentionStrategy", "GatheredKeysAttention", "HeadSelection", "UlyssesAttention",
    "register_attention_strategy"
]

register_attention_strategy("ulysses", UlyssesAttention())
register_attention_strategy("gathered_keys", GatheredKeysAttention())
register_attention_strategy("auto", AutoAttention())
