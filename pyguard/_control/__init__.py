"""Live config (published rules and forced breakers) and votes, for a host and its fleet."""
