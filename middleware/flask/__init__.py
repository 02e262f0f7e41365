"""The Flask extension."""

from pyguard.middleware.flask._extension import FlaskGuard

__all__ = ["FlaskGuard"]
