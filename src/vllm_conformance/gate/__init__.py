"""Verdicts from saved reports."""
