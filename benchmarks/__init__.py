"""The benchmark: `python -m benchmarks`. It needs a GPU, PyTorch, CuPy and nvmath-python."""
