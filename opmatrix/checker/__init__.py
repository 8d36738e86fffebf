"""Runs transforms on a user's own model or function, and finds what to blame."""
