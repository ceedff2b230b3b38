"""Measurements, run from the repository's root as `python -m benchmarks.NAME`. docs/ has their figures."""
