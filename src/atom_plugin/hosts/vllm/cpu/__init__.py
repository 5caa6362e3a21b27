"""What serves on a CPU."""
