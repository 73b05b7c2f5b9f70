"""cuBLAS through ctypes: search < library < handles < the backends."""
