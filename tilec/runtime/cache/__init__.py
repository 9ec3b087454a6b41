"""What is kept on disk: compiled kernels, the fingerprints that find them, and the form of the files."""
