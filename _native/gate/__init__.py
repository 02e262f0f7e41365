"""Admission: matches a request to its rules, and gives it a permit, a wait or a refusal."""
