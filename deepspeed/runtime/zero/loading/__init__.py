# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Loads a from_pretrained checkpoint into shards. It builds on editing/, sharding/ and meta/."""
