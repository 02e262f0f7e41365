"""The state file: finding, opening and removing it, and the documents that are stored in it."""
