"""Boots the engine that a case needs, and ends it."""
