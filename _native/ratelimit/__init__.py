"""Token buckets (GCRA): rates, charging, and the compiled part of limiters."""
