"""``pyguard replay``: runs access logs through a gate of its own, on the logs' clock.

A line goes through ``files``, ``formats``, ``logs`` and ``ordering`` to the gate in ``run``, and
its verdict to a rule's ``tally``.
"""
