"""What an engine is booted with, and what rules it out."""
