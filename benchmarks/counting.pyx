"""The gate's own counting for a request that one rule serves, with nothing else."""

from pyguard._native.shm.layout cimport SERVED, WAS_SERVED
from pyguard._native.shm.records cimport Record, count, count_request


def count_served(Record record, size_t times):
    for _ in range(times):
        count_request(record.host, WAS_SERVED)
        count(record, SERVED)
