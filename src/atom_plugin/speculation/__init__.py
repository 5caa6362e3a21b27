"""Speculative decoding: chains of greedy drafts, kept while they equal the samples."""
