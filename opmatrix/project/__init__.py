"""Turns options into a matrix, by calling the collectors that it needs."""
