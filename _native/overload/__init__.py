"""Load shedding: delay signals, the adaptive limit, and scaling by CPU and memory."""
