# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""Carries what a script writes to the weights at stages 1 and 2 into the fp32 copy, which a step would put back."""

import torch

from deepspeed.runtime.zero.per_parameter.layouts import PartitionedGroups


class EditedWeights:
    """A write through `.data` leaves no trace but the values, so it compares checksums of this rank's part."""

    def __init__(self, layout: PartitionedGroups) -> None:
        self._layout = layout
        self.note()

    def _checksums(self) -> torch.Tensor:
        parts = map(self._layout.weights, range(len(self._layout.masters)))
        return torch.stack([part.view(torch.int32).sum(dtype=torch.int32) for part in parts])

    def note(self) -> None:
        """Call it when ZeRO has written the weights."""
        self._noted = self._checksums()

    @torch.no_grad()
    def carry_over(self) -> None:
        """No collective. It waits for the device."""
        layout = self._layout
        if getattr(layout.zero, "offloaded_states", None):
            return
        for param, whole in layout.replaced():
            whole.copy_(param.reshape(-1))
            param.data = whole.view(param.shape)
        if torch.equal(now := self._checksums(), self._noted):
            return
        self._noted = now
        for flat, master in enumerate(layout.masters):
            weights = layout.weights(flat).to(master.device)
            torch.where(weights == master.to(weights.dtype), master, weights.to(master.dtype), out=master.data)
