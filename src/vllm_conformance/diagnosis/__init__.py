"""`explain` and `export`: where a saved failure is, and a reproduction that needs no suite."""
