# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tiles and offload, so that a slice's logits and activations are never whole on the device."""
