# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes a transformers model, called with one rank's slice, act as it does on the whole sequence."""
