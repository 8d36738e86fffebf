"""Keeps a marked block of a GitHub issue, or of a Markdown file, up to date."""
