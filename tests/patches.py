"""Alters perfmapd from within, for `harness.patched`. A name that no longer exists is an error."""

import os
import pkgutil
import time


def _find(name):
    """Returns the owner, the name and the value of an attribute, given its path in perfmapd."""
    path, _, attribute = f"perfmapd.{name}".rpartition(".")
    owner = pkgutil.resolve_name(path)
    return owner, attribute, getattr(owner, attribute)


def replace(name, value):
    owner, attribute, _ = _find(name)
    setattr(owner, attribute, value)


def wrap(name, wrapper):
    """Has calls go to `wrapper`, which is given the original and then the arguments."""
    _, _, original = _find(name)
    replace(name, lambda *arguments, **options: wrapper(original, *arguments, **options))


def before(name, action, when=lambda *_: True):
    """Runs `action` before each call whose arguments satisfy `when`."""

    def wrapper(original, *arguments, **options):
        if when(*arguments):
            action()
        return original(*arguments, **options)

    wrap(name, wrapper)


def throw_once(name, when=lambda *_: True):
    """Makes the first call whose arguments satisfy `when` raise an exception."""
    faults = [RuntimeError(f"a test's fault in {name}")]

    def throw():
        if faults:
            raise faults.pop()

    before(name, throw, when)


def hang():
    time.sleep(3600)


def hold_until(gate, name, when=lambda *_: True):
    """Makes calls wait until the file `gate` exists."""

    def wait():
        while not os.path.exists(gate):
            time.sleep(0.01)

    before(name, wait, when)
