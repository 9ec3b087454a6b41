"""Grids of coloured, labelled cells, and their forms for a terminal, a browser and LaTeX."""
