# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Builds a model in zero.Init, and places it for an engine. It builds on loading/ and the folders below that."""
