# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Tensors that stand for the whole sequence on every rank, while each rank holds only its slice of them."""

# Each adds its functions to WholeTensor.
from . import operators, reductions  # noqa: F401
