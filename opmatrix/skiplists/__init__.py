"""A static reader of PyTorch's test files and docs. It never imports or runs them."""
