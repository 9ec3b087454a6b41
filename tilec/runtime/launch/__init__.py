"""From a call's arguments to a running kernel: the general path, the warm path, and the three backends."""
