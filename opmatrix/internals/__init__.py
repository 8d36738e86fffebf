"""The only place that uses torch's private names."""
