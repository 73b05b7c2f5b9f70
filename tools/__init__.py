"""Tools for maintainers. They are not installed."""
