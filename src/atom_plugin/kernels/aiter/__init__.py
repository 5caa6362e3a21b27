"""AMD's AITER kernels, behind our op interface."""
