"""What the tests and the benchmarks share. See docs/development.md."""
