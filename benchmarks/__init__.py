"""Benchmarks of quality and speed against other methods. Run `python -m benchmarks --help`."""
