"""Known cuBLAS bugs against GEMMs and releases. The data is in gemm_core/data/bugs.toml."""
