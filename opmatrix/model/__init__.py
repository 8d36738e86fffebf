"""Plain data and the rules that decide on it. Nothing here imports torch."""
