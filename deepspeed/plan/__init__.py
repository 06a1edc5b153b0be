# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ds_plan: how long a sequence fits, and with which config, from a model's config alone."""
