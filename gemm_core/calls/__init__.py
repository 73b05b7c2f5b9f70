"""The path of one call: from its arrays, through a cached routine, to the launch."""
