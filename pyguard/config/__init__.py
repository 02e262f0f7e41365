"""Settings: read from what people type, and checked once."""
