"""`audit`: the GEMMs of anyone's program, from cuBLAS's two logs."""
