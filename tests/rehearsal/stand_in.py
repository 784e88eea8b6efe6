"""What every stand-in needs before any of a vendor's code is imported."""

import os
import sys
from importlib.machinery import PathFinder

LOOPBACK = (None, "", "localhost", "127.0.0.1", "::1")


def announce(what):
    """The suite marks its report as a rehearsal with these words."""
    os.environ["VC_REHEARSAL"] = what


def hide_cpu_kernels():
    """Vendors build vLLM with no kernels. The CPU build's first library would also need AVX-512."""
    sys.modules["vllm._C"] = None


def host_of(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        return arguments[0]
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        return arguments[1][0]
    return None


def refuse_other_hosts(event, arguments):
    host = host_of(event, arguments)
    if (host.decode() if isinstance(host, bytes) else host) not in LOOPBACK:
        raise PermissionError(f"A rehearsal stays on loopback, and {host} is not.")


def stay_on_loopback():
    sys.addaudithook(refuse_other_hosts)


class _Finder:
    def __init__(self, name, load):
        self._name, self._load = name, load

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._load(module, execute)
        return spec


def after_import(name):
    """Call the decorated function with the module, before its importer sees it."""

    def register(amend):
        def load(module, execute):
            execute(module)
            amend(module)

        sys.meta_path.insert(0, _Finder(name, load))
        return amend

    return register


def in_place_of(name, **contents):
    """The module's own code never runs; those in its package still import."""
    sys.meta_path.insert(0, _Finder(name, lambda module, execute: vars(module).update(contents)))
