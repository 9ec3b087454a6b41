"""What the runtime costs: launches, compiles, start-up, tuning and memory. Run `python -m benchmarks.runtime`."""
