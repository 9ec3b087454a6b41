"""The plan: what a program does and holds, and how long that takes for each way to run it."""
