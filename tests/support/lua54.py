"""A server that runs scripts in Lua 5.4, as Dragonfly does, on the data of a real Redis.

Redis's own Lua is 5.1, where every number is a float. In 5.4 integers wrap around, a whole float
prints as "1.0", and ``%d`` of a fraction raises.
"""

import hashlib
import socketserver
import threading
from contextlib import contextmanager, suppress

import redis
from lupa.lua54 import LuaError, LuaRuntime, lua_type

from tests.support.redis import HOST, RedisServer

_SHIM = b"""
local command = ...
struct = { pack = string.pack, unpack = string.unpack }
redis = {
  pcall = command,
  status_reply = function(text) return { ok = text } end,
  error_reply = function(text) return { err = text } end,
  call = function(...)
    local reply = command(...)
    if type(reply) == 'table' and reply.err then error(reply.err, 0) end
    return reply
  end,
}
KEYS, ARGV = {}, {}
setmetatable(_G, { __index = function(_, name) error('no global ' .. name) end })
"""


class Scripts:
    """Runs one script at a time. ``errors`` are those that scripts have raised."""

    def __init__(self, server):
        self.errors = []
        self._connection = redis.Connection(*server.address, protocol=2)
        self._lua = LuaRuntime(encoding=None)
        self._lua.execute(_SHIM, self._command)
        self._compiled = {}
        self._lock = threading.Lock()

    def close(self):
        self._connection.disconnect()

    def answer(self, name, script, count, *words):
        with self._lock:
            if name.upper() == b"EVAL":
                source, script = script, hashlib.sha1(script).hexdigest().encode()
                self._compiled[script] = self._lua.compile(source)
            if script not in self._compiled:
                return b"-NOSCRIPT No matching script\r\n"
            names = self._lua.globals()
            names[b"KEYS"] = self._lua.table(*words[: int(count)])
            names[b"ARGV"] = self._lua.table(*words[int(count) :])
            try:
                return _encoded(self._compiled[script]())
            except LuaError as error:
                self.errors.append(str(error))
                return b"-ERR %b\r\n" % ascii(error).encode()

    def _command(self, *words):
        self._connection.send_command(*[_argument(word) for word in words])
        try:
            return self._to_lua(self._connection.read_response())
        except redis.ResponseError as error:
            return self._lua.table_from({b"err": str(error).encode()})

    def _to_lua(self, reply):
        if isinstance(reply, list):
            return self._lua.table(*map(self._to_lua, reply))
        return False if reply is None else reply


def _argument(word):
    return b"%.17g" % word if isinstance(word, float) else word


def _encoded(value):
    if lua_type(value) == "table":
        for field, mark in ((b"err", b"-"), (b"ok", b"+")):
            if value[field] is not None:
                return mark + value[field] + b"\r\n"
        return b"*%d\r\n%b" % (len(value), b"".join(map(_encoded, value.values())))
    if isinstance(value, bytes):
        return b"$%d\r\n%b\r\n" % (len(value), value)
    return b"$-1\r\n" if value is None or value is False else b":%d\r\n" % value


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError, redis.ConnectionError):
            while line := self.rfile.readline():
                words = [self._read_word() for _ in range(int(line[1:]))]
                self.wfile.write(self.server.scripts.answer(*words))

    def _read_word(self):
        return self.rfile.read(int(self.rfile.readline()[1:]) + 2)[:-2]


@contextmanager
def lua54():
    """Yields the Redis that has the data, with the ``url`` and the ``errors`` of the scripts."""
    with RedisServer() as data, socketserver.ThreadingTCPServer((HOST, 0), _Handler) as front:
        front.daemon_threads, front.scripts = True, Scripts(data)
        data.url, data.errors = f"redis://{HOST}:{front.server_address[1]}", front.scripts.errors
        threading.Thread(target=front.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield data
        finally:
            front.shutdown()
            front.scripts.close()
