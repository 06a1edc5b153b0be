# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What changes when ZeRO-3's module hooks gather and release."""
