"""Measures support by running the transforms."""
