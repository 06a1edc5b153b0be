# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team

import pkgutil

import pytest

import deepspeed
from deepspeed.utils.moved import MOVED


@pytest.mark.parametrize("old", MOVED)
def test_an_old_path_leads_to_the_same_object(old):
    names = {}
    exec("from {} import {} as found".format(*old.rsplit(".", 1)), names)
    assert names["found"] is pkgutil.resolve_name(MOVED[old]) is eval(old, dict(deepspeed=deepspeed))


def test_a_name_that_never_was_there_is_an_import_error():
    with pytest.raises(ImportError, match="nothing"):
        from deepspeed.runtime.sequence_parallel.loader import nothing  # noqa: F401
