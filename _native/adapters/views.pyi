from collections.abc import Awaitable

from pyguard._native.base.refusals import Refused
from pyguard._native.gate.gate import RequestContext

class ViewCheck:
    identity: object
    def check(self, context: RequestContext, native: object = None, /) -> Refused | None: ...
    def start_check(
        self, context: RequestContext, native: object = None, /
    ) -> Awaitable[Refused | None] | None: ...
