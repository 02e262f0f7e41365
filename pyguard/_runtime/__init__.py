"""Process-level services: threads, sockets, waiting, logging and platform differences."""
