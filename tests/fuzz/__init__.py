"""The differential fuzzer. See docs/fuzzing.md."""
