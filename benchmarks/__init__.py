"""Times the same kernel text under tilec and Triton, beside the vendor libraries. Run `python -m benchmarks`."""
