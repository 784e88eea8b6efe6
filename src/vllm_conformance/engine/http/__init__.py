"""Asks vLLM's server over HTTP: one that the suite starts, or one that the user names."""
