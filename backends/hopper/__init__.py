"""Our own tensor-core kernels for Hopper, for what cuBLAS cannot do."""
