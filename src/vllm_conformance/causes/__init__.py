"""Groups failures by what brings them about, and says whose that is."""
