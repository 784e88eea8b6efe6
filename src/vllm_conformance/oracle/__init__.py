"""Judges completions against the reference's scores. Pure NumPy."""
