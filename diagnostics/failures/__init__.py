"""`explain`: from anyone's error text to ranked causes. Its data is in data/failures.toml."""
