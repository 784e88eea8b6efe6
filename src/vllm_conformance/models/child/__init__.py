"""Builds and reads checkpoints. It imports Transformers, so it runs in child processes only."""
