"""Native kernels for x86-64 and aarch64. The C is in csrc/."""
