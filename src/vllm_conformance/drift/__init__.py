"""Finds the names that the suite uses and a release of vLLM lacks. It reads source, and imports neither."""
