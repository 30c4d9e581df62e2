"""What tests and benchmarks share: real servers to run, and seeded traffic to send them."""
