"""The emulated GPU: tinygrad's decoder and arithmetic, and our memory, lanes and matrices."""
