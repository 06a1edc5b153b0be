# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The whole sequence's loss from those of its slices, with a gradient that counts each token once."""
