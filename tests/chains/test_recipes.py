"""The manual's recipes, against a real gRPC server and a real database."""

from tests.project.test_docs import ROOT, examples, run

PAGE = examples(ROOT / "docs/guide/outbound.md")

GRPC = """
import threading, types
from concurrent.futures import ThreadPoolExecutor
from pyguard import BreakerOpen

has_ended, seen = threading.Event(), []

def scan(sample, context):
    seen.append(context.time_remaining())
    if sample == b"hang":
        has_ended.wait()
    context.abort(grpc.StatusCode[sample.decode()], "")

server = grpc.server(ThreadPoolExecutor(30))
handlers = {"Scan": grpc.unary_unary_rpc_method_handler(scan)}
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Engine", handlers)])
port = server.add_insecure_port("127.0.0.1:0")
server.start()
channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
grpc.channel_ready_future(channel).result(60)
stub = types.SimpleNamespace(Scan=channel.unary_unary("/Engine/Scan"))

def outcome(sample):
    try:
        ask_engine(stub, sample)
    except grpc.RpcError as error:
        return error.code().name
    except BreakerOpen:
        return "open"

app = Flask("with_views")
FlaskGuard(guard).init_app(app)
app.get("/hang")(lambda: outcome(b"hang"))
try:
    for code in "NOT_FOUND", "RESOURCE_EXHAUSTED":
        assert code in [outcome(code.encode()) for _ in range(25)][-5:]
    for _ in range(25):
        app.test_client().get("/hang", headers={"X-Request-Timeout-Ms": "10"})
    assert seen[-1] < 2.1 and guard.breaker("engine").state == "closed"
    assert "open" in [outcome(b"UNAVAILABLE") for _ in range(25)]
finally:
    has_ended.set()
    server.stop(0)
"""

DATABASE = """
import sqlalchemy
from pyguard import BreakerOpen

def errors(engine, statement):
    found = []
    for _ in range(25):
        try:
            run(engine, sqlalchemy.text(statement))
        except Exception as error:
            found.append(type(error))
    return found

engine = sqlalchemy.create_engine("sqlite:///scans.db")
run(engine, sqlalchemy.text("create table scans (hash primary key)"))
assert errors(engine, "insert into scans values (1)") == [exc.IntegrityError] * 24
lost = errors(sqlalchemy.create_engine("sqlite:///missing/scans.db"), "select 1")
assert lost[0] is exc.OperationalError and BreakerOpen in lost
"""


def test_grpc_answers_and_short_deadlines_leave_the_breaker_closed(tmp_path):
    run([*PAGE, GRPC], tmp_path)


def test_database_opens_the_breaker_only_when_it_is_in_trouble(tmp_path):
    run([*PAGE, DATABASE], tmp_path)
