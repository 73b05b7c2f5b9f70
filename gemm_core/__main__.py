"""`python -m gemm_core` is `gemm-doctor`."""

from gemm_core.diagnostics.cli import main

main()
