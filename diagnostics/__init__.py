"""What can go wrong, and gemm-doctor. This package installs as `gemm_core.diagnostics`."""

__all__: list[str] = []
