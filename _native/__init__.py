"""The compiled core: every decision, made in memory that the workers of a host share."""
