"""From a call in Python to a running kernel: arguments, specialisation, and the three backends."""
