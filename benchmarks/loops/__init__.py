"""Loops that are not a plain matmul or forward attention, each in several spellings, beside the libraries."""
