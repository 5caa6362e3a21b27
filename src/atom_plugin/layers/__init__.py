"""Pieces of a model, composed from kernel calls. They do no arithmetic of their own."""
