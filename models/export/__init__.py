"""Exports PyTorch modules to ONNX, and quantizes them."""
