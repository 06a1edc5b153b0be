# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Models that are built on the meta device: they get shards, and do not run until those are filled."""
