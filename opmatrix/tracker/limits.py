"""Limits that the command line shows as defaults, apart from the code that applies them, so that --help is quick."""

BODY_LIMIT = 65_536
"""GitHub's, in characters."""
MAX_WAIT = 900
"""The longest wait for a rate limit, in seconds."""
