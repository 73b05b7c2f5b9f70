"""`env`, `fleet` and `selftest`: what is installed, and whether it works."""
