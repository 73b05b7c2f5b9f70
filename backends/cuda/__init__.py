"""The CUDA device: memory, streams, graphs and our own kernels."""
