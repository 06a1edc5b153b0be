# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Layers that look beyond one token outside attention, and what makes each kind exact on a slice.

A new kind is one file with a LayerAdapter, and a call of `register_layer_adapter`.
"""

from .embedded_media import EmbeddedMedia
from .images import Images
from .query_temperature import QueryTemperature
from .registry import LayerAdapter, register_layer_adapter
from .rope import LengthDependentRope
from .router_loss import RouterLoss
from .wrapping import wrap_forward

__all__ = ["LayerAdapter", "register_layer_adapter", "wrap_forward"]

for _adapter in (LengthDependentRope(), QueryTemperature(), RouterLoss(), Images(), EmbeddedMedia()):
    register_layer_adapter(_adapter)
