"""Samples that opmatrix adds to PyTorch's: for operators without an OpInfo, and calls that models make."""
