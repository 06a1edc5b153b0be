# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Reads and writes the values of a ZeRO-3 parameter. It imports none of the folders beside it."""
