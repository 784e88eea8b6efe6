"""The report's format, and known failures."""
