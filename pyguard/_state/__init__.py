"""The files that hold host memory."""
