"""What runs in the reference's process, which never imports vLLM."""
