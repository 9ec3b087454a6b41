"""Each family writes one kind of kernel, and gives the grid to launch it on."""
