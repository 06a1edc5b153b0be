# SPDX-License-Identifier: Apache-2.0

# DeepSpeed Team

import gc
import types

import pytest

from deepspeed.utils.patching import Handles, Patch


class Parent:

    @classmethod
    def name(cls):
        return cls.__name__


class Child(Parent):
    pass


def test_a_patch_lasts_from_install_to_remove():
    owner = types.SimpleNamespace(old=1)
    patch = Patch(owner, old=2, new=3)
    assert vars(owner) == dict(old=1)
    patch.install()
    assert vars(owner) == dict(old=2, new=3)
    patch.remove()
    assert vars(owner) == dict(old=1)
    owner.old = 4
    patch.remove()
    assert owner.old == 4


def test_garbage_collection_removes_nothing():
    items = {}
    Patch(items, key=1).install()
    gc.collect()
    assert items == dict(key=1)


@pytest.mark.parametrize("owner", [Parent, Child])
def test_an_inherited_class_method_is_one_again(owner):
    with Patch(owner, name=None):
        assert Child.name is None
    assert Child.name() == "Child" and "name" not in vars(Child)


def test_an_install_that_fails_changes_nothing():

    class Owner:
        fixed = property(lambda self: 0)

    owner = Owner()
    with pytest.raises(AttributeError):
        Patch(owner, free=1, fixed=1).install()
    assert not vars(owner)


def test_a_second_install_is_refused():
    with Patch({}, key=1) as patch, pytest.raises(RuntimeError, match="installed already"):
        patch.install()


def test_a_handle_that_raises_does_not_stop_the_others():
    items = {}
    with pytest.raises(ZeroDivisionError):
        Handles(Patch(items, key=1).install(), lambda: 1 / 0).remove()
    assert not items


def test_handles_are_removed_in_reverse_and_only_on_error():
    items = dict(key=0)
    handles = Handles()
    with handles.removed_on_error():
        handles.add(Patch(items, key=1).install(), Patch(items, key=2).install())
    assert items == dict(key=2)
    with pytest.raises(KeyboardInterrupt), handles.removed_on_error():
        raise KeyboardInterrupt
    assert items == dict(key=0)
