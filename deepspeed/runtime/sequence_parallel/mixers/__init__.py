# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Convolutions and recurrences over a sequence that is split across ranks. The kernel is passed in."""
