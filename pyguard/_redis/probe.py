"""Tries a new connection with everything that a request needs, and finds out what is behind it."""

import os
import struct
from typing import NamedTuple

from pyguard._redis.topology import Address, Topology
from pyguard._redis.wire import BUCKET, HOSTS, Call, CallError, Reply, ServerError, Wire, WrongReply

_TAKE, _REFUND = b"0", b"2"
# A bucket of one token, which takes 5 s to come back: see Description in script_call.pyx.
_BUCKET = struct.pack("<14d", 1000, 5e9, 5e6, 0, 1, 5e6, 0, 0, 0, 1, 0, 0, 0, 0)
_REPLY = struct.Struct("<4d")
# The chance that a proxy puts this many keys on one of two shards is one in four billion.
_KEYS = 33
_GROUP = 4  # and the first key. Redis hangs up on a longer command, rather than ask for a password


class Probed(NamedTuple):
    wire: Wire
    takes_many_keys: bool  # one script call sees every key


def connect(topology: Topology, address: Address, prefix: bytes, timeout: float) -> Probed:
    """Connect to a server, and raise unless it runs our scripts within ``timeout``."""
    wire = Wire(topology.connect(address))
    try:
        return Probed(wire, _probe(wire, topology, address, prefix + b"probe:", timeout))
    except BaseException:
        wire.socket.close()
        raise


def _probe(wire: Wire, topology: Topology, address: Address, prefix: bytes, timeout: float) -> bool:
    """Drain some buckets one by one, and see whether a call with several finds them all drained.

    A cluster refuses that call. A sharding proxy runs it on the first key's shard, without a word.
    """
    keys = topology.keys_on(address, lambda: prefix + os.urandom(8).hex().encode(), _KEYS)
    if not keys:
        return False
    first = keys[:1]
    groups = [first + keys[i : i + _GROUP] for i in range(1, len(keys), _GROUP)]
    singles = [_call(_TAKE, [key]) for key in (*keys, *first)]
    looks = [_call(_TAKE, group) for group in groups]  # the first key refuses, so they take nothing
    refunds = [_call(_REFUND, group) for group in groups]
    count, last = HOSTS.call(first, [b"probe"]), _call(_REFUND, first)
    replies = wire.exchange([*singles, *looks, *refunds, count, last], timeout)
    for call in (*singles, count, last):
        if isinstance(reply := replies[call], ServerError) and reply.is_redirect:
            topology.redirect(str(reply), address)
        elif isinstance(reply, CallError):
            raise reply
        elif call is not count and len(reply) != _REPLY.size:
            raise WrongReply
    return not topology.is_cluster and all(_is_drained(replies[call]) for call in looks)


def _call(operation: bytes, keys: list[bytes]) -> Call:
    return BUCKET.call(keys, [operation, _BUCKET * len(keys)])


def _is_drained(reply: Reply) -> bool:
    if isinstance(reply, CallError) or len(reply) % _REPLY.size:
        return False
    return all(debt for _, debt, _, _ in _REPLY.iter_unpack(reply))
