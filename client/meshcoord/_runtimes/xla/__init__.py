"""The PyTorch/XLA runtime."""
