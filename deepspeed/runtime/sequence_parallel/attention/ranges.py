# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Which keys each query sees, in linear memory. K is the number of keys, and Q that of the queries among them."""

from dataclasses import dataclass

import torch

from .balance import Span


@dataclass(frozen=True, eq=False)
class KeyRanges:
    """Token t of sample b sees the keys k with start[b, t] <= k < stop[b, t] and valid[b, k]. All are on the host.

    Attributes:
        queries: the tokens whose attention is wanted.
    """
    start_BK: torch.Tensor
    stop_BK: torch.Tensor
    valid_BK: torch.Tensor
    queries: Span

    @classmethod
    def whole(cls, start_BS: torch.Tensor, stop_BS: torch.Tensor, valid_BS: torch.Tensor) -> "KeyRanges":
        return cls(start_BS, stop_BS, valid_BS, (0, valid_BS.shape[1]))

    @property
    def is_square(self) -> bool:
        return self.queries == (0, self.valid_BK.shape[1])

    def of_queries(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The start and stop as (B, Q), and `valid_BK`."""
        return self.start_BK[:, slice(*self.queries)], self.stop_BK[:, slice(*self.queries)], self.valid_BK

    def cost(self) -> torch.Tensor:
        """For each token, the keys that it sees in all samples, plus one."""
        before_BK = torch.nn.functional.pad(self.valid_BK.cumsum(1), (1, 0))
        return (before_BK.gather(1, self.stop_BK) - before_BK.gather(1, self.start_BK)).sum(0) + 1

    def keys_of(self, queries: Span) -> Span:
        """It holds those queries too."""
        low, high = queries
        return min(low, int(self.start_BK[:, low:high].min())), max(high, int(self.stop_BK[:, low:high].max()))

    def narrow(self, queries: Span, keys: Span) -> "KeyRanges":
        low, high = keys
        start_BK, stop_BK = ((ends[:, low:high] - low).clamp(0, high - low) for ends in (self.start_BK, self.stop_BK))
        return KeyRanges(start_BK, stop_BK, self.valid_BK[:, low:high], (queries[0] - low, queries[1] - low))
