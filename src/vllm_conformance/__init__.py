"""Conformance tests that gate a vLLM release on every hardware backend."""

__version__ = "0.1.0"
