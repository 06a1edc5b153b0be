# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The error for a bad config, and the test for a value that counts something."""

from numbers import Real


class DeepSpeedConfigError(Exception):
    """The config cannot be used as it is."""


def is_count(value: object) -> bool:
    """Whether `value` is a whole number of at least 1. 2.0 is one, and True is not."""
    return isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer() and not value < 1
