"""Our own kernels for the products that memory holds back: tiny, small, thin and decode."""
