"""The commands. Each parses its options, asks a set of operators or another package, and prints."""
