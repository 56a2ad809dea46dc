"""Performance benchmarks and the chaos run."""
