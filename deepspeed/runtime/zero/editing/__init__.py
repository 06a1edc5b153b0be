# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Keeps load_state_dict, deepcopy, resizing and saving right on a sharded model. It builds on sharding/ and meta/."""
