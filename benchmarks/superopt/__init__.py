"""The superoptimizer's searches, and its kernels against torch.compile."""
