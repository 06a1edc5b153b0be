# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Decorators for the methods of ZeRO's optimizers that work on the flat groups. `per_parameter` may be None."""

import functools
from collections.abc import Callable
from typing import Any


def _through(name: str) -> Callable[[Callable], Callable]:

    def decorate(method: Callable) -> Callable:

        @functools.wraps(method)
        def call(zero: Any, *args: object, **kwargs: object) -> Any:
            if zero.per_parameter is None:
                return method(zero, *args, **kwargs)
            return getattr(zero.per_parameter, name)(functools.partial(method, zero), *args, **kwargs)

        return call

    return decorate


on_flat_groups = _through("on_flat_groups")
reduces = _through("reduce")
steps = _through("step")
drops_gradients = _through("zero_grad")
saves = _through("state_dict")
loads = _through("load_state_dict")
destroys = _through("destroy")
