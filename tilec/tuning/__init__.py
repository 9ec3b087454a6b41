"""Choosing among ways to launch: the timer, the tuner, the cost model, and the saved results."""
