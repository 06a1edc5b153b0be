# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team
"""What tests must do differently on the older transformers that `make test-versions` runs them with."""

import pytest
import torch
import transformers
from packaging.version import Version


def before(version):
    return Version(transformers.__version__) < Version(version)


def since(version, feature):
    """Marks a test of a feature that transformers got in `version`."""
    return pytest.mark.skipif(before(version), reason=f"transformers has {feature} only since {version}")


def in_dtype(dtype):
    """The keyword for from_pretrained."""
    return {"torch_dtype" if before("4.56") else "dtype": dtype}


def keeping_documents_apart(model):
    """For the oracle. Before 4.53 transformers' masks ignore position_ids, so it is given the mask that they mean."""

    def add_mask(_backbone, args, kwargs):
        if (positions := kwargs.get("position_ids")) is None or kwargs.get("attention_mask") is not None:
            return None
        document = (positions == 0).cumsum(1)
        seen = (document[:, :, None] == document[:, None]).tril()[:, None]
        if window := getattr(model.config, "sliding_window", None):
            seen = seen.triu(1 - window)
        return args, dict(kwargs, attention_mask=torch.where(seen, 0.0, torch.finfo(torch.float32).min))

    if before("4.53"):
        model.get_decoder().register_forward_pre_hook(add_mask, with_kwargs=True)
    return model
