"""What becomes of the flags and the config, before any weights are loaded."""
