# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Lets a script use sharded weights, gradients and optimizer state as if they were whole tensors."""
