"""Analyses, and one file per pass."""
