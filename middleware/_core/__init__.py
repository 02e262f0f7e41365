"""What the adapters share. An adapter only translates between this and its framework."""
