"""Counts a process's requests in flight, and the order in which they end.

A long poll or a hung call is in flight but in no queue, and must not keep others out for ever. So
requests belong to generations, and only the latest two are counted.
"""

from libc.stdint cimport uint64_t


cdef struct Flight:  # one request, from its admission to its end
    bint is_open
    uint64_t began, generation
    uint64_t ahead  # counted when it began
    uint64_t ended_before, closed_before
    uint64_t route  # see routes.pxd; 0 if the path was not read

cdef struct Flights:
    uint64_t counted, newest  # in flight, of two generations and of the latest
    uint64_t generation, generation_began
    uint64_t opened, closed  # ever
    uint64_t ended  # those of them that may have stood in a queue


cdef inline void open_uncounted(const Flights* flights, Flight* flight, uint64_t now) noexcept:
    flight[0] = Flight(True, now, 0, flights.counted, flights.ended, flights.closed, 0)


cdef inline void open_flight(Flights* flights, Flight* flight, uint64_t now) noexcept:
    open_uncounted(flights, flight, now)
    flight.generation = flights.generation
    flights.opened += 1
    flights.counted += 1
    flights.newest += 1


cdef inline bint close_flight(Flights* flights, Flight* flight) noexcept:
    """Return whether it was still counted."""
    cdef bint is_counted = flight.generation + 1 >= flights.generation
    flight.is_open = False
    flights.closed += 1
    flights.counted -= is_counted
    flights.newest -= flight.generation == flights.generation
    return is_counted


cdef inline void next_generation(Flights* flights, uint64_t now) noexcept:
    flights.counted, flights.newest = flights.newest, 0
    flights.generation += 1
    flights.generation_began = now


cdef inline void forget_flights(Flights* flights) noexcept:
    flights.counted = flights.newest = 0
    flights.generation += 2


cdef inline uint64_t ended_during(const Flights* flights, const Flight* flight) noexcept:
    return flights.ended - flight.ended_before


cdef inline bint has_overtaken(const Flights* flights, const Flight* flight) noexcept:
    """Whether most of those ahead of it are still in flight, so it stood in no queue with them."""
    return 2 * ended_during(flights, flight) < flight.ahead


cdef inline bint was_left_behind(const Flights* flights, const Flight* flight) noexcept:
    """Whether far more ended meanwhile than were ahead of it, so it waited for something else."""
    return flights.closed - flight.closed_before > 4 * flight.ahead + 32
