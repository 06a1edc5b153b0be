# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What scripts written for DeepSpeed 0.20.3 need, on top of the rest of the package.

Only the release's own entry points import it: ulysses_sp.py, and the engine for its backward.
"""
