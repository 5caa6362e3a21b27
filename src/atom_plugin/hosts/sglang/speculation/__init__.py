"""Our own speculative worker. SGLang's needs kernels for trees, and verifies by argmax."""
