# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Carries what a script writes to the weights at stages 1 and 2 into the fp32 copy, which a step would put back."""

import torch

from deepspeed.runtime.zero.per_parameter.layouts import PartitionedGroups

# A sum for each, so that moved values show too. It is a prime, which no tensor's rows line up with.
_COLUMNS = 4099


class EditedWeights:
    """A write through `.data` leaves no trace but the values, so it compares checksums of this rank's part."""

    def __init__(self, layout: PartitionedGroups) -> None:
        self._layout = layout
        self.note()

    def _checksums(self) -> torch.Tensor:
        sums = []
        for flat in range(len(self._layout.masters)):
            words = self._layout.weights(flat).view(torch.int32)
            rows, rest = words.tensor_split([len(words) - len(words) % _COLUMNS])
            sums += [rows.view(-1, _COLUMNS).sum(0, dtype=torch.int32), rest]
        return torch.cat(sums)

    def note(self) -> None:
        """Call it when ZeRO has written the weights."""
        self._noted = self._checksums()

    @torch.no_grad()
    def carry_over(self, replaced: bool) -> None:
        """No collective. It waits for the device.

        Args:
            replaced: take in a new `.data` too. That overwrites the old one, which a script may mean to put back.
        """
        layout = self._layout
        if getattr(layout.zero, "offloaded_states", None):
            return
        for param, whole in layout.replaced() if replaced else ():
            whole.copy_(param.reshape(-1))
            param.data = whole.view(param.shape)
        if torch.equal(now := self._checksums(), self._noted):
            return
        self._noted = now
        for flat, master in enumerate(layout.masters):
            weights = layout.weights(flat).to(master.device)
            torch.where(weights == master.to(weights.dtype), master, weights.to(master.dtype), out=master.data)
