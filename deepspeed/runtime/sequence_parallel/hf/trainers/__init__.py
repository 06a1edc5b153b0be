# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Makes each sequence-parallel group look like one process to an Accelerator, a Trainer and TRL's trainers."""
