"""Times the ways to run a spec, and remembers the winner."""
