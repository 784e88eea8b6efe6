"""Ids, requests, completions and errors: what every other folder shares."""
