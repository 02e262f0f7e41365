"""What the rest needs of the process: threads, sockets, waiting, logging and the platform."""
