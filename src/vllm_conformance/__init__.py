"""Conformance tests that gate a vLLM release on every hardware backend."""


def __getattr__(name: str) -> str:
    """The version is looked up late, as every child process imports this package and few ask for it."""
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm_conformance.core.version import version

    return version()
