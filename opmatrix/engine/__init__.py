"""Applies a transform to a function of tensors, and judges the result."""
