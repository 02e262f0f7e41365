"""``status --fleet`` and ``top --fleet``: ask every host for a report, and add them up."""
