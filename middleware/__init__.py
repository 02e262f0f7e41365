"""Adapters that put a guard in front of an app. Flask's and Django's have their own modules."""

from pyguard.middleware.asgi import ASGIMiddleware
from pyguard.middleware.wsgi import WSGIMiddleware

__all__ = ["ASGIMiddleware", "WSGIMiddleware"]
