# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Joins this repository to the DeepSpeed release that it changes. Standard library only: setup.py imports it."""


class ForkError(Exception):
    """A fault that the person at the terminal can mend; the message says how."""
