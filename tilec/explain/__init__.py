"""What a kernel became: the facts that `tilec explain` reports, and their forms for a terminal and a browser."""
