# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""A module's output that is computed later from other tensors, so that its gradient may go straight to those."""

from collections.abc import Callable

import torch


class DeferredOutput(torch.Tensor):
    """What the engine and ZeRO-3 do to an output for backward, they do to its sources."""

    def sources(self) -> list[torch.Tensor]:
        """Every gradient for it reaches these."""
        raise NotImplementedError

    def map_sources(self, function: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """The same output, computed from `function(source)`."""
        raise NotImplementedError


def with_sources(outputs: object) -> object:
    """`outputs` in nested lists, with its sources in the place of each deferred one."""
    if isinstance(outputs, (tuple, list, dict)):
        return [with_sources(item) for item in (outputs.values() if isinstance(outputs, dict) else outputs)]
    return outputs.sources() if isinstance(outputs, DeferredOutput) else outputs
