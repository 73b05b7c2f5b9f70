"""`explain`: anyone's error text to ranked causes. The data is in gemm_core/data/failures.toml."""
