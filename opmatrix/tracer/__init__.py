"""Records what programs call."""
