"""Recipes, and the checkpoints that are built from them."""
