"""The one gate under every adapter: finds the rules of a request, and asks for its permit."""

cimport cython
from libc.stdint cimport uint64_t

from ..ratelimit.charges cimport Charge
from ..shm.host cimport refresh
from ..http.keys cimport Readings, hash_key
from ..shm.layout cimport SHED, WAS_EXEMPT, WAS_SHED
from .permit cimport new_permit
from .preflight cimport charge_preflight, keep_on_host
from ..shm.records cimport count_refusal, count_request, tally
from ..http.request cimport new_request
from ..overload.shedding cimport NORMAL, UNSAID, Priority

from ..http.headers import STYLES
from .permit import VIEW_PERMITS
from ..base.refusals import shed

CONTEXT_KEY = "pyguard.context"
cdef str _CONTEXT_KEY = CONTEXT_KEY
# A client can name any number of methods, so callables are asked about these only.
cdef frozenset USUAL_METHODS = frozenset(
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT", "QUERY"])


cdef bint _test_as(object test, Request request, str method) except -1:
    """What a callable says of the request once a method-override layer has made it this."""
    request.shown_method = method
    try:
        return test(request)
    finally:
        request.shown_method = None


cdef bint _applies(CompiledRule rule, Request request) except -1:
    """Under its own method, or any that it may be overridden to."""
    if ((rule.methods is None or request.method_name() in rule.methods)
            and (rule.when is None or rule.when(request))):
        return True
    if not request.other_methods():
        return False
    for method in request.other_methods() & (rule.methods or USUAL_METHODS):
        if rule.when is None or _test_as(rule.when, request, method):
            return True
    return False


cdef bint _holds_for_every_method(object test, Request request) except -1:
    if not test(request):
        return False
    for method in request.other_methods():
        if method not in USUAL_METHODS or not _test_as(test, request, method):
            return False
    return True


@cython.final
cdef class RuleSet:
    def __init__(self, rules):
        cdef CompiledRule rule
        cdef Match match
        self.rules = tuple(rules)
        self.everywhere = []
        for index, rule in enumerate(self.rules):
            self.has_max_wait |= rule.max_wait > 0
            self.has_conditions |= rule.methods is not None or rule.when is not None
            for pattern in rule.patterns:
                self.paths = self.paths or Paths()
                self.paths.add(pattern, index)
            if not rule.patterns:
                match = Match()
                match.rule = index
                self.everywhere.append(match)

    cdef list by_path(self, Request request):
        """One for each rule, in their order."""
        cdef list found
        if self.paths is None:
            return self.everywhere
        found = self.everywhere[:]
        self.paths.match_loosely(request.route(), found)
        if request.other_path is not None:
            self.paths.match_loosely(request.other_path, found)
        return found

    cdef list matches(self, Request request):
        """One for each rule that applies."""
        cdef list found = self.by_path(request), kept
        cdef Match match
        if not self.has_conditions:
            return found
        kept = []
        for match in found:
            if _applies(<CompiledRule>self.rules[match.rule], request):
                kept.append(match)
        return kept


@cython.final
@cython.freelist(8)
cdef class RequestContext:
    """What the limits of a view need of a request that has passed the gate.

    It is in the environ or scope, to which it also refers: the adapter takes it out afterwards.
    """

    def meet(self, limit, RuleSet rules not None):
        """The permit of a view's limit, or None if the request has met that limit already."""
        if self.met is None:
            self.met = []
        elif limit in self.met:
            return None
        if rules.has_conditions:
            # A layer that has read a form may have changed the framework's request alone.
            method = getattr(self.native, "method", None)
            if isinstance(method, str) and method != self.request.method_name():
                self.request._other_methods = self.request.other_methods() | {method.upper()}
        permit = self.gate.enter_view(self.request, rules)
        self.met.append(limit)  # only now: a check that was interrupted may be tried again
        return permit

    def before_view(self):
        """The view's own code is about to run, so a request like a preflight pays as any other.

        Return its refusal, or None. Like that of a view's limit, it leaves the request nothing.
        """
        cdef Request request = self.request
        cdef CompiledRule rule
        cdef Permit permit
        request.runs_view = True
        if request.deferred is None:
            return None
        (rule, refusal), request.deferred = request.deferred, None
        count_refusal(rule.record, refusal)
        permit = self.gate.enter_view(request, RuleSet(()))
        permit.refusal = refusal
        return refusal

    def has_met(self, limit):
        return self.met is not None and limit in self.met


@cython.final
cdef class Gate:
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

    def install(self, rules):
        """Each request meets the old rules or the new ones, never a mixture."""
        self.rules = RuleSet(rules)

    @property
    def minds_queue_age(self):
        return self.shedder.max_wait > 0 or self.rules.has_max_wait

    cdef bint sheds(self, RuleSet rules, list matches, Request request) except -1:
        """Of the rules that say, the lowest priority and the shortest wait count."""
        cdef Priority priority = UNSAID
        cdef uint64_t max_wait = 0
        cdef bint is_doubtful
        cdef CompiledRule rule
        cdef Match match
        for match in matches:
            rule = <CompiledRule>rules.rules[match.rule]
            # There may be no layer to override it, so the method that it names wins it no favour.
            is_doubtful = (rule.methods is not None and request.method_name() not in rule.methods
                           or rule.when is not None and len(request.other_methods()))
            if rule.priority < priority and not (is_doubtful and rule.priority > NORMAL):
                priority = rule.priority
            if rule.max_wait and not (is_doubtful and 0 < self.shedder.max_wait < rule.max_wait):
                max_wait = min(max_wait or rule.max_wait, rule.max_wait)
        return self.shedder.sheds(request, priority, max_wait)

    cdef bint exempts(self, Request request) except -1:
        if (self.exempt_paths is not None and self.exempt_paths.matches_strictly(request.route())
                and request.other_path is None):
            return True
        if self.exempt_networks.size:
            request.locate()
            if request.has_address and self.exempt_networks.contains(request.address):
                return True
        for test in self.exempt_tests:
            if _holds_for_every_method(test, request):
                return True
        return False

    cdef int apply(self, CompiledRule rule, Match match, Permit permit, bint preflight) except -1:
        cdef Request request = permit.request
        cdef tuple rates = rule.rates
        cdef double cost = rule.cost
        cdef Readings key
        cdef bint is_repeated
        key.first = key.last = rule.record.seed
        if rates or rule.plans is not None or rule.concurrency_per_key:
            hash_key(&self.attachment.secret, rule.key, request, match, &key)
        is_repeated = key.last != key.first
        other_rates = rates
        if rule.plans is not None:
            plan = rule.plans.find(request)
            rates = rule.plans.rates_for(plan, &key.first)
            other_rates = rule.plans.rates_for(plan, &key.last) if is_repeated else ()
        if rule.find_cost is not None and (rates or other_rates):
            cost = rule.find_cost(request)
        # One that gives two keys pays as any other request.
        if preflight and not is_repeated:
            return charge_preflight(permit, rule, rates, key.first, cost)
        permit.applied(rule, rates, key.first, cost, False)
        if is_repeated:
            permit.applied(rule, other_rates, key.last, cost, True)
        return 0

    cdef str dearest_method(self, CompiledRule rule, Match match, Request request):
        """The one under which the rule's callables charge most; None for the request's own."""
        cdef Permit trial
        cdef Charge* charge
        cdef double most = -1, nanoseconds
        cdef str dearest = None
        cdef size_t i
        if not request.other_methods():
            return None
        for method in (None, *sorted(request.other_methods() & USUAL_METHODS)):
            trial, nanoseconds = self.let_past(request), 0
            request.shown_method = method
            try:
                self.apply(rule, match, trial, False)
            finally:
                request.shown_method = None
            for i in range(trial.size):
                charge = &trial.charges[i]
                nanoseconds += <double>charge.price / charge.shape.ticks_per_ns
            if nanoseconds > most:
                dearest, most = method, nanoseconds
        return dearest

    cpdef Permit receive(self, Request request, object adapter, bint is_exempt):
        """Leaves a `RequestContext` with the request. An exempt one meets only the limits of its view."""
        cdef RequestContext context = request.fields.get(_CONTEXT_KEY)
        cdef Permit permit
        if (context is not None and context.gate is self and context.request.route() == request.route()
                and context.request.client == request.client):
            # An adapter further out has charged it, and will take over the permits of its view.
            permit = self.let_past(request)
            permit.is_for_view = True
            return permit
        context = RequestContext.__new__(RequestContext)
        context.adapter = adapter
        context.gate = self
        context.request = request
        request.put(_CONTEXT_KEY, context)
        refresh(self.attachment)
        # The adapter found the view by the method as it stands.
        is_exempt = is_exempt and not request.other_methods()
        first_sync = self.attachment.first_sync
        if first_sync is not None and first_sync.holds_requests() and not (
                is_exempt or self.exempts(request)):
            permit = self.let_past(request)
            permit.waiting = True  # with no claims: the waiter sleeps, and then calls `resume`
            return permit
        if not is_exempt:
            return self.pass_through(self.rules, request, False)
        return self.count_exempt(self.let_past(request))

    def admit(self, raw, bint asgi, adapter, receive=None):
        """The method `receive`, for a request of which the adapter has nothing more to tell."""
        cdef Request request = new_request(raw, asgi, self.proxies)
        request._receive = receive
        return self.receive(request, adapter, False)

    cdef Permit enter_view(self, Request request, RuleSet rules):
        """For the limits of a view, met after the guard's own and once the user is known.

        The permit is left in the environ or scope, for the request's first permit to take over.
        """
        cdef Permit permit = self.pass_through(rules, request, True)
        request.raw.setdefault(VIEW_PERMITS, []).append(permit)
        return permit

    cdef Permit count_exempt(self, Permit permit):
        count_request(self.attachment.host, WAS_EXEMPT)
        permit.served = True  # so that a refusal from its view is counted
        return permit

    cdef Permit let_past(self, Request request):
        """A permit that holds nothing."""
        return new_permit(self.store, self.style, request)

    cdef Permit pass_through(self, RuleSet rules, Request request, bint is_for_view):
        cdef Permit permit = new_permit(self.store, self.style, request)
        permit.is_for_view = is_for_view
        return self.decide(rules, permit)

    def resume(self, Permit permit not None):
        """Decide on a request that has waited for the host to hear from ZooKeeper."""
        refresh(self.attachment)
        permit.waiting = False
        self.decide(self.rules, permit)

    cdef Permit decide(self, RuleSet rules, Permit permit):
        cdef Request request = permit.request
        cdef bint is_for_view = permit.is_for_view
        cdef list matches
        cdef CompiledRule rule
        cdef Match match
        cdef bint preflight
        if not self.attachment.enabled or self.exempts(request):
            return permit if is_for_view else self.count_exempt(permit)
        matches = rules.matches(request)
        if (not is_for_view and (self.shedder.max_wait or rules.has_max_wait)
                and self.sheds(rules, matches, request)):
            permit.refusal = shed()
            count_request(self.attachment.host, WAS_SHED)
            for match in matches:
                tally((<CompiledRule>rules.rules[match.rule]).record, SHED)
            return permit
        preflight = request.is_preflight()
        for match in matches:
            rule = <CompiledRule>rules.rules[match.rule]
            if rule.plans is not None or rule.find_cost is not None:
                request.shown_method = self.dearest_method(rule, match, request)
            try:
                self.apply(rule, match, permit, preflight and rule.methods is None)
            finally:
                request.shown_method = None
        if preflight:
            keep_on_host(permit)
        permit.enter()
        return permit
