"""Pieces of a model. They are composed from a back end's ops, and know no host."""
