"""Fleet-wide limits. The decisions are in the compiled core; this is the shell that talks."""
