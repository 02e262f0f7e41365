"""A Django service that leaves its guard unused until a request comes."""

import json
import os

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

from pyguard import Guard, Rule
from pyguard._control import first_sync

first_sync._LONGEST = 20 * 10**9  # a busy machine may need longer than a host would wait
route = Rule("route", path="/route", breaker=True)
guard = Guard("test", [route], exempt=["/healthz"], **json.loads(os.environ["OPTIONS"]))

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    MIDDLEWARE=["pyguard.middleware.django.GuardMiddleware"],
    PYGUARD=guard,
)
urlpatterns = [path("<name>", lambda request, name: HttpResponse())]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
