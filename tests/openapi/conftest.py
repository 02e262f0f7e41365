import pytest
from django.conf import settings
from django.test import override_settings

from tests.middleware.django import django_site  # noqa: F401 (it makes the settings)


@pytest.fixture(autouse=True)
def _spectacular():
    """REST framework's decorators read this setting, so it is made before any view."""
    chosen = {"DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema"}
    with override_settings(REST_FRAMEWORK=settings.REST_FRAMEWORK | chosen):
        yield
