"""Supervised child processes, and the typed conversation with them."""
