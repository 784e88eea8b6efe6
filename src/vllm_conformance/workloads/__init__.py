"""What is sent to an engine."""
