# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""ds_verify: trains a small model of the user's kind under the user's config, beside plain PyTorch."""
