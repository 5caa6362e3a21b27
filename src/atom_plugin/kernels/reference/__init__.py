"""Plain torch, computing in fp32. It defines the right answer for every other back end."""
