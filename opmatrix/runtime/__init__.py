"""What the probe, the tracer and `check` share when they run torch."""
