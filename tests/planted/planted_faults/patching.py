"""Wraps vLLM's functions, which are named as `module:attribute.path`."""

import functools
import inspect
import pkgutil


def around(target):
    """Replace the target with the decorated function, which gets the original as its first argument."""
    module, _, path = target.partition(":")
    parent, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{parent}")
    original = getattr(owner, name)

    def install(replacement):
        @functools.wraps(original)
        def patched(*args, **kwargs):
            return replacement(original, *args, **kwargs)

        static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        setattr(owner, name, staticmethod(patched) if static else patched)
        return replacement

    return install
