"""The gate, which every adapter calls: it finds a request's rules and decides on its permit."""

cimport cython
from libc.stdint cimport uint64_t

from ..base.clock cimport NEVER, read_clock
from ..base.deadlines cimport begin_deadline, open_deadlines
from ..http.timeouts cimport asked_timeout
from ..overload.shedding cimport queued_at
from .applied cimport AppliedRule
from .blocks cimport has_blocks
from .charging cimport add_rules
from .matching cimport applies, has_method, is_true_for_every_method, priority_under
from ..shm.host cimport refresh
from ..http.methods cimport is_handshake
from ..shm.layout cimport SHED, WAS_BLOCKED, WAS_EXEMPT, WAS_REFUSED, WAS_SHED
from ..shm.records cimport count_refusal, count_request, tally
from ..http.request cimport new_request
from ..overload.demand cimport NORMAL, UNSET, Priority

from ..http.headers import STYLES
from ..http.methods import WEBSOCKET
from .permit import VIEW_PERMITS
from ..base.refusals import blocked, out_of_time, shed

CONTEXT_KEY = "pyguard.context"
cdef str _CONTEXT_KEY = CONTEXT_KEY


@cython.final
cdef class RuleSet:
    """An immutable list of compiled rules, indexed by path."""

    def __init__(self, rules):
        cdef CompiledRule rule
        cdef Match match
        self.rules = tuple(rules)
        self.everywhere = []
        self.by_path = {}
        for index, rule in enumerate(self.rules):
            self.has_max_wait |= rule.max_wait > 0
            self.has_deadline |= rule.deadline != NEVER
            self.has_priority |= rule.priority != UNSET or rule.find_priority is not None
            self.has_conditions |= rule.methods is not None or rule.when is not None
            self.has_socket_rules |= rule.methods is not None and WEBSOCKET in rule.methods
            for pattern in rule.patterns:
                self.paths = self.paths or Paths()
                self.paths.add(pattern, index)
                if None not in pattern.segments:
                    self.by_path["/" + "/".join(pattern.segments)] = None
            if not rule.patterns:
                match = Match()
                match.rule = index
                self.everywhere.append(match)

    cdef list on_path(self, str path):
        """Return a Match for each rule that fits the path. The list may be shared."""
        cdef list found
        known = self.by_path.get(path, False)
        if type(known) is list:
            return <list>known
        found = self.everywhere[:]
        self.paths.match_loosely(path, found)
        if known is None:
            self.by_path[path] = found
        return found

    cdef list matches(self, Request request):
        """Return a Match for each rule that applies, in the order of the rules."""
        cdef list found = self.everywhere
        cdef bint is_socket
        if self.paths is not None:
            found = self.on_path(request.route())
            if request.other_path is not None:
                found = found[:]
                self.paths.match_loosely(request.other_path, found)
        if not self.has_conditions:
            return found
        is_socket = self.has_socket_rules and is_handshake(request.fields, request.asgi)
        return [match for match in found
                if applies(<CompiledRule>self.rules[(<Match>match).rule], request, is_socket)]


@cython.final
@cython.freelist(8)
cdef class RequestContext:
    """The state that view limits need for a request that has passed the gate.

    It is stored in the environ or scope and refers back to it, so the adapter must remove it.
    """

    def apply_limit(self, limit, RuleSet rules not None, method=None):
        """Apply a view's limit and return its permit, or None if it has been applied already.

        `method` is the method that the view will see. If it differs, it counts as an override.
        """
        if self.applied_limits is None:
            self.applied_limits = []
        elif limit in self.applied_limits:
            return None
        if isinstance(method, str) and method != self.request.method_name():
            self.request._other_methods = self.request.other_methods() | {method.upper()}
        permit = self.gate.enter_view(self.request, rules)
        if permit.has_own_queue and self.in_flight is not None:
            self.in_flight.leave_app_queue()
        self.applied_limits.append(limit)  # last, so an interrupted check can be retried
        return permit

    def before_view(self):
        """Note that the view is about to run, so an apparent preflight counts as a normal request.

        Return the refusal that it was spared, or None. A refusal returns all its tokens and slots.
        """
        cdef Request request = self.request
        cdef AppliedRule applied
        cdef Permit permit
        request.runs_view = True
        if request.deferred is None:
            return None
        (applied, refusal), request.deferred = request.deferred, None
        count_refusal(applied.rule.record, refusal)
        applied.rule.lists.note_refused(request, applied.listed_key, refusal)
        permit = self.gate.enter_view(request, RuleSet(()))
        permit.refusal = refusal
        return refusal

    def has_applied(self, limit):
        return self.applied_limits is not None and limit in self.applied_limits


@cython.final
cdef class Gate:
    """Decides on requests: exemptions first, then blocks, shedding and the rules that match."""

    def __init__(self, Store store not None, Proxies proxies not None, Shedder shedder not None,
                 *, headers, exempt_paths, Networks exempt_networks not None, exempt_tests):
        self.store = store
        self.attachment = store.attachment
        self.proxies = proxies
        self.shedder = shedder
        self.style = STYLES[headers]
        self.rules = RuleSet(())
        for pattern in exempt_paths:
            self.exempt_paths = self.exempt_paths or Paths()
            self.exempt_paths.add(pattern, 0)
        self.exempt_networks = exempt_networks
        self.exempt_tests = tuple(exempt_tests)
        self.blocklist = Blocklist(self.attachment.host)

    def install(self, rules):
        """Replace the rules. Each request sees the old set or the new one, never a mixture."""
        self.rules = RuleSet(rules)

    @property
    def limits_queue_age(self):
        return self.shedder.max_wait > 0 or self.rules.has_max_wait

    cdef bint sheds(self, RuleSet rules, list matches, Permit permit) except -1:
        """Whether to shed the request, by the lowest priority and `max_wait` among its rules."""
        cdef Request request = permit.request
        cdef Priority priority = UNSET, given
        cdef uint64_t max_wait = 0
        cdef bint is_doubtful
        cdef CompiledRule rule
        cdef Match match
        # Under WSGI any request can claim to be a handshake, so that too is doubtful.
        cdef bint is_socket = (
            rules.has_socket_rules and request.asgi and is_handshake(request.fields, True))
        for match in matches:
            rule = <CompiledRule>rules.rules[match.rule]
            # The app may ignore an override method, so that method cannot earn better treatment.
            is_doubtful = (not has_method(rule, request, is_socket)
                           or rule.when is not None and len(request.other_methods()))
            given = priority_under(rule, request)
            if given < priority and not (is_doubtful and given > NORMAL):
                priority = given
            if rule.max_wait and not (is_doubtful and 0 < self.shedder.max_wait < rule.max_wait):
                max_wait = min(max_wait or rule.max_wait, rule.max_wait)
        request.priority = NORMAL if priority == UNSET else priority
        return permit.in_flight is not None and self.shedder.sheds(
            permit.in_flight, request, max_wait)

    cdef bint is_in_time(self, RuleSet rules, list matches, Permit permit) except -1:
        """Give the request the soonest of its deadlines, if any. False if that has passed."""
        cdef uint64_t allowed = asked_timeout(permit.request), at = NEVER, now = 0
        cdef Match match
        if rules is not None and rules.has_deadline:
            for match in matches:
                allowed = min(allowed, (<CompiledRule>rules.rules[match.rule]).deadline)
        if allowed != NEVER:
            now = read_clock(self.attachment.clock)
            at = queued_at(permit.in_flight, permit.request, now) + allowed
        elif not open_deadlines:
            return True
        permit.deadline = begin_deadline(
            at, self.attachment.clock, self.attachment, permit.request.raw)
        return at > now

    cdef Permit refuse_early(self, RuleSet rules, list matches, Permit permit, object refusal):
        cdef Match match
        permit.refusal, permit.deadline = refusal, None
        self.shedder.note_refused(permit.in_flight, permit.request, refusal)
        permit.free_worker()
        count_request(self.attachment.host, WAS_SHED)
        for match in matches:
            tally((<CompiledRule>rules.rules[match.rule]).record, SHED)
        return permit

    cdef bint exempts(self, Request request) except -1:
        if (self.exempt_paths is not None and self.exempt_paths.matches_strictly(request.route())
                and request.other_path is None):
            return True
        if self.exempt_networks.size:
            request.locate()
            if request.has_address and self.exempt_networks.contains(request.address):
                return True
        for test in self.exempt_tests:
            if is_true_for_every_method(test, request):
                return True
        return False

    cpdef bint blocks(self, Request request) except -1:
        """Whether the client is blocked. A trusted proxy is not, or its health checks would be."""
        request.locate()
        return (request.has_address
                and self.blocklist.contains(request.address, self.attachment.clock)
                and not request.is_proxys_own())

    cpdef Permit receive(self, Request request, object adapter, bint is_exempt):
        """Decide on a new request, and store a `RequestContext` in its environ or scope.

        If `is_exempt`, the request skips the guard's rules, but not the limits of its view.
        """
        cdef RequestContext context = request.fields.get(_CONTEXT_KEY)
        cdef Permit permit
        if (context is not None and context.gate is self
                and context.request.route() == request.route()
                and context.request.client == request.client):
            # An outer adapter has charged the request, and will merge its views' permits.
            permit = self.new_permit(request)
            permit.is_for_view = True
            return permit
        context = RequestContext.__new__(RequestContext)
        context.adapter = adapter
        context.gate = self
        context.request = request
        request.put(_CONTEXT_KEY, context)
        refresh(self.attachment)
        self.store.serves_requests = True
        # The adapter found the exempt view by the real method, which an override may change.
        is_exempt = is_exempt and not request.other_methods()
        permit = self.new_permit(request)
        if (self.shedder.max_wait or self.rules.has_max_wait or self.rules.has_deadline) and (
                self.attachment.enabled):
            context.in_flight = permit.in_flight = self.shedder.arrive(request)
        first_sync = self.attachment.first_sync
        if first_sync is not None and first_sync.holds_requests() and not (
                is_exempt or self.exempts(request)):
            permit.waiting = True  # no rules yet: the waiter sleeps, then calls `resume`
            return permit
        return self.count_exempt(permit) if is_exempt else self.decide(self.rules, permit)

    def admit(self, raw, bint asgi, adapter, receive=None):
        """Like the method `receive`, but from an environ or scope."""
        cdef Request request = new_request(raw, asgi, self.proxies)
        request._receive = receive
        return self.receive(request, adapter, False)

    cdef Permit enter_view(self, Request request, RuleSet rules):
        """Apply a view's rules. This runs after the guard's own, once the user is known.

        The permit is stored in the environ or scope, to be merged into the request's main permit.
        """
        cdef Permit permit = self.new_permit(request)
        permit.is_for_view = True
        self.decide(rules, permit)
        request.raw.setdefault(VIEW_PERMITS, []).append(permit)
        return permit

    cdef Permit count_exempt(self, Permit permit):
        count_request(self.attachment.host, WAS_EXEMPT)
        if self.attachment.enabled:  # it is never shed, but its calls still fit its client's time
            self.is_in_time(None, None, permit)
        permit.served = True  # so that a refusal from its view is counted
        return permit

    cdef Permit new_permit(self, Request request):
        cdef Permit permit = Permit.__new__(Permit)
        permit.store = self.store
        permit.style = self.style
        permit.request = request
        return permit

    def resume(self, Permit permit not None):
        """Decide on a request that has waited for the host's first sync."""
        refresh(self.attachment)
        permit.waiting = False
        self.decide(self.rules, permit)

    cdef Permit decide(self, RuleSet rules, Permit permit):
        cdef Request request = permit.request
        cdef bint is_for_view = permit.is_for_view
        cdef list matches
        if not self.attachment.enabled or self.exempts(request):
            return permit if is_for_view else self.count_exempt(permit)
        if has_blocks(self.blocklist) and not is_for_view and self.blocks(request):
            permit.refusal = blocked(request.client)
            permit.free_worker()
            count_request(self.attachment.host, WAS_REFUSED)
            count_request(self.attachment.host, WAS_BLOCKED)
            return permit
        matches = rules.matches(request)
        if not is_for_view:
            if (permit.in_flight is not None or rules.has_priority) and self.sheds(
                    rules, matches, permit):
                return self.refuse_early(rules, matches, permit, shed())
            if not self.is_in_time(rules, matches, permit):
                return self.refuse_early(rules, matches, permit, out_of_time())
        if self.rules.has_priority or rules.has_priority:
            permit.use_priority(self.shedder.max_wait)
        add_rules(permit, rules.rules, matches)
        permit.enter()
        if permit.in_flight is not None:
            permit.in_flight.begin(request, permit.has_own_queue)
        return permit
