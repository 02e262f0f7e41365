"""The services under load: a module for each framework, whose ``app`` the server imports."""
