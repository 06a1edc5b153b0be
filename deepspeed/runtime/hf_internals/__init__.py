# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""All that DeepSpeed's loading and sequence parallelism know about the inside of transformers, peft and accelerate.

They are optional, so nothing here imports them before the program has.
"""
