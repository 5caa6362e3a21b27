"""Tests that need a real GPU, AMD's or NVIDIA's, and no host."""
