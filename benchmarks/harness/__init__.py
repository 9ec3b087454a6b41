"""What every suite uses to compile, check, time and report. docs/performance.md says how the parts fit.

The process that runs a suite never starts CUDA, which would not work in the workers that it forks.
"""
