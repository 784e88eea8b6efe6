"""Saved reports: writing them, reading them, judging them and showing them. Nothing here needs vLLM."""
