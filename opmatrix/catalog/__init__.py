"""The installed torch: its public APIs, its OpInfos and their decorators."""
