"""The subject: how vLLM is started and asked. Only `child` imports it."""
