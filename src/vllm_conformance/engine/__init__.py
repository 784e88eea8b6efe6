"""The pytest side of engines: starting, asking and ending child processes. Nothing here imports vLLM."""
