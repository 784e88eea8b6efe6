"""Boots the engine that a case needs, and hands it to the check with its reference."""
