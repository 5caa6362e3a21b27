"""Our model and attention, as vLLM wants them to look."""
