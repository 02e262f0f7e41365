"""The Flask extension."""

from pyguard.middleware.flask.extension import FlaskGuard

__all__ = ["FlaskGuard"]
