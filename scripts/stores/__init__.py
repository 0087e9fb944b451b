"""Object stores on loopback, for the tests and the benchmarks."""
