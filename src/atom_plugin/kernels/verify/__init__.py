"""Compares a back end with `reference`: the self-check at load, and the problems that it uses."""
