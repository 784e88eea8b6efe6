"""What a check holds of an engine."""
