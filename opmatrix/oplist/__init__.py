"""PyTorch's selective-build lists."""
