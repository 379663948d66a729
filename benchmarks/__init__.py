"""Benchmarks. They are run from the repository's root, and are not part of the package."""
