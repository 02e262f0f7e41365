"""Apps for real servers, set up as the manual says. Spans go to a file, a line each."""

import os
from contextlib import ExitStack

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from pyguard import Guard, Rule
from tests.telemetry.sites import SITES

exporter = ConsoleSpanExporter(
    out=open("spans.jsonl", "a"),  # noqa: SIM115 (for the life of the worker)
    formatter=lambda span: span.to_json(indent=None) + "\n",
)
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

guard = Guard("traced", [Rule("closed", path="/closed", rate="0/day")], max_keys=100)
stack = ExitStack()
app = SITES[os.environ["SITE"]](guard, None, stack)
