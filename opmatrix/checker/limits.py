"""The limits of `check`, apart from the code that needs torch, so that `--help` can show them."""

MAX_JACOBIAN = 10_000_000
OLDEST_TORCH = (2, 5)
