# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""From a collator's batch to each rank's slice, and from a slice to its SequenceContext."""
