"""Code that runs in child processes. Only here may vLLM, torch and Transformers be imported."""
