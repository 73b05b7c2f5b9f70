"""The CPU: NumPy as a backend and as a device."""
