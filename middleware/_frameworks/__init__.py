"""Hooks into the frameworks that an app has loaded. ``_core`` imports none of them."""
