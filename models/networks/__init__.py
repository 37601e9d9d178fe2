"""Network architectures, as PyTorch modules. Only training and export import them."""
