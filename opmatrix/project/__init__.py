"""The options of a run, and the workspace that fetches the inputs which they name."""
