"""The state file that a host's workers share: its layout, locks, names, key table and slots."""
