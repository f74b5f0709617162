"""Cases, splits and training scenes, and the `Benchmark` record that describes them."""
