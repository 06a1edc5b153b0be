# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Gives the script's optimizer its own parameters back: their groups, gradients, state and shapes."""
