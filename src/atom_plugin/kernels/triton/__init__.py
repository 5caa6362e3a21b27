"""Our own GPU kernels, in Triton. Plain GEMMs go to torch."""
