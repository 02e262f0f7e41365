"""The compiled halves of the middleware, which serve admitted requests."""
