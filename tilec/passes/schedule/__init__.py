"""Decides which warps do what, which thread holds which element, and what runs ahead of what."""
