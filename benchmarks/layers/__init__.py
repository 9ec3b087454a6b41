"""The ready kernels that train and serve a model, each against a library or a copy."""
