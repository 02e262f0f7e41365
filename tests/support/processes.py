"""Workers for tests: forked ones, which are quick, and fresh interpreters."""

import ctypes
import mmap
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback

import pytest

from tests.support.servers import ROOT, TIMEOUT

_libc_fork = ctypes.PyDLL(None).fork
forking = multiprocessing.get_context("fork")


def fork_without_hooks():
    """As a server written in C does. A child hangs if a thread has asked for the GIL."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1)  # so a thread waits for a second before it asks
    try:
        time.sleep(0.001)  # and any that has asked already gets its turn
        return _libc_fork()
    finally:
        sys.setswitchinterval(interval)


def shared_numbers(count):
    """Zeros that forked workers share. Each is read and written whole."""
    return memoryview(mmap.mmap(-1, 8 * count)).cast("Q")


class Worker:
    """Calls a function in a forked process."""

    def __init__(self, function, *args, fork=os.fork):
        self._results, writer = forking.Pipe(duplex=False)
        self.pid = fork()
        if self.pid == 0:
            try:
                writer.send((function(*args), None))
            except BaseException:
                writer.send((None, traceback.format_exc()))
            finally:
                os._exit(0)
        writer.close()

    def result(self):
        """What it returned. The process has gone by then."""
        assert self._results.poll(TIMEOUT), "the worker hangs"
        value, error = self._results.recv()
        self.kill()
        assert error is None, error
        return value

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        if not os.WIFSTOPPED(os.waitpid(self.pid, os.WUNTRACED)[1]):  # macOS may lack waitid
            with self._results:
                pytest.fail(f"the worker had ended with {self._results.recv()}")

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        if not self._results.closed:
            self._results.close()
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)


class Workers(list):
    def start(self, function, *args, **options):
        self.append(Worker(function, *args, **options))
        return self[-1]

    def run(self, function, *args, **options):
        return self.start(function, *args, **options).result()

    def race(self, count, function):
        """The results of ``function(index)`` in workers that leave a barrier together."""
        barrier = forking.Barrier(count, timeout=TIMEOUT)

        def racer(index):
            barrier.wait()
            return function(index)

        return [worker.result() for worker in [self.start(racer, i) for i in range(count)]]

    def hold(self, function):
        """A worker that has called the function, and keeps what it returned until it is killed."""
        done, tell = forking.Pipe(duplex=False)

        def holder():
            _kept = function()
            tell.send(None)
            while True:
                signal.pause()

        with done, tell:
            worker = self.start(holder)
            ready = multiprocessing.connection.wait([done, worker._results], TIMEOUT)
            assert done in ready, worker.result()
        return worker


@pytest.fixture
def workers():
    started = Workers()
    yield started
    for worker in started:
        worker.kill()


def run_python(code, *options, python=sys.executable, cwd=ROOT):
    return subprocess.run(
        [python, *options, "-c", textwrap.dedent(code)],
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
