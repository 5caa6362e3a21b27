"""What is checked in a request before it reaches the engine."""
