"""Files, the cache, text, terminals, child processes and HTTP. Nothing here knows about torch."""
