"""The check of a view's limit, which each request to the view makes."""

from ..gate.gate cimport RequestContext, RuleSet
from ..gate.permit cimport Permit


cdef class ViewCheck:
    """The base of ``ViewLimit``, whose Python methods register it, wait and refuse."""

    cdef public object identity
    cdef tuple latest  # the gate of the latest request, and this limit's rule in its guard

    def check(self, RequestContext context not None, native=None, /):
        """Apply the limit, waiting if it says so. Return the refusal, or None."""
        permit = self.enter(context, native)
        return None if permit is None else self._settle(context, permit)

    def start_check(self, RequestContext context not None, native=None, /):
        """Like `check`, but return an awaitable of the result, or None if the request passes."""
        permit = self.enter(context, native)
        return None if permit is None else self._settle_async(context, permit)

    cdef Permit enter(self, RequestContext context, native):
        """Return the limit's permit, or None if there is nothing more to do."""
        cdef RuleSet rules
        cdef Permit permit
        latest = self.latest
        if latest is None or latest[0] is not context.gate:
            latest = self.latest = context.gate, self.view_rule_in(context.adapter.guard)
        rules = <RuleSet?>latest[1].rules
        context.native = native
        # Middleware that has read a form may have overridden the method on `native` alone.
        method = getattr(native, "method", None) if rules.has_conditions else None
        permit = context.apply_limit(self.identity, rules, method)
        if permit is None or not (
                permit.waiting or permit.has_breaker or permit.refusal is not None):
            return None
        return permit
