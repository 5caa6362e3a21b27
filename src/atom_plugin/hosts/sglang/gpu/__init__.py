"""What serves on a GPU."""
