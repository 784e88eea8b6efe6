"""The host reference: Transformers scores what the engine said. Only `child` imports it."""
