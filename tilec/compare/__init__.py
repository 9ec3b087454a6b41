"""`tilec compare`: repeats the launches of a program for Triton under tilec, and reports how the two differ."""
