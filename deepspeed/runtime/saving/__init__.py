# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Checkpoints and exports that are whole or absent, and errors that reach every rank."""
