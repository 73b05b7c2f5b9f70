"""Ways to run a spec. This package installs as `gemm_core.backends`."""
