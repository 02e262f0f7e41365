"""Lets ``INSTALLED_APPS`` name this package, so that its checks run before any import of it."""

from django.apps import AppConfig


class GuardConfig(AppConfig):
    name = "pyguard.middleware.django"
    label = "pyguard"
