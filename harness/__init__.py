"""Real servers and generated images, for both the tests and the benchmarks."""
