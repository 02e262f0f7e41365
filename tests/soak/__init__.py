"""Three hosts of the scan service, under load and random faults: ``make soak``."""
