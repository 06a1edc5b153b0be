# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""The sanity check for writes inside a GatheredParameters that has no modifier_rank."""

import zlib

import torch

from deepspeed.comm.flags import all_reduce_any
from deepspeed.runtime.zero.sharding.zero_parameter import ZeroParameter
from deepspeed.utils.debug import param_names


class WriteCheck:
    """Remembers the content of gathered `params`, to tell later whether any rank has written to them."""

    def __init__(self, params: list[ZeroParameter]) -> None:
        self._params = params
        self._before = list(map(_state, params))

    def error_message(self) -> str | None:
        """A collective. What to raise on every rank, if any rank has written."""
        written = [_state(param) != before for param, before in zip(self._params, self._before, strict=True)]
        votes = all_reduce_any(written, self._params[0].ds_process_group)
        names = [name_in_errors(param) for param, vote in zip(self._params, votes, strict=True) if vote]
        if not names:
            return None
        return (f"Detected in-place modification of {', '.join(names)} inside GatheredParameters with "
                "modifier_rank=None, which discards it. Pass modifier_rank=0 to keep the values of rank 0.")


def _state(param: ZeroParameter) -> tuple:
    # A write through .data or numpy leaves the version as it is.
    content = param.data.reshape(-1).view(torch.uint8).cpu().numpy()
    return param._version, param.data_ptr(), zlib.crc32(content.data)


def name_in_errors(param: ZeroParameter) -> str:
    return param_names[param] if param in param_names else f"a parameter of shape {tuple(param.ds_shape)}"
