"""Whole models under torch.compile: tilec's backend against Inductor alone."""
