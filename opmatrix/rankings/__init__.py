"""Usage files, and the ranking of the shipped models."""
