"""A token bucket as a textbook has it, in exact fractions. Times are nanoseconds."""

from fractions import Fraction


class Bucket:
    def __init__(self, count, period, burst):
        self.rate = Fraction(count) / period
        self.burst = burst
        self.tokens = Fraction(burst)

    def advance(self, time):
        self.give(time * self.rate)

    def give(self, tokens):
        self.tokens = min(self.burst, self.tokens + tokens)

    def take(self, cost):
        self.tokens -= cost

    def has(self, cost):
        return cost <= self.tokens

    def time_until(self, tokens):
        return max(0, tokens - self.tokens) / self.rate


class UsedTokens:
    """One key under several settings. What it has used drains at the last taker's rate."""

    def __init__(self, period):
        self.period = period
        self.used = Fraction(0)
        self.rate = Fraction(1)

    def advance(self, time):
        self.give(time * self.rate)

    def give(self, tokens):
        self.used = max(0, self.used - tokens)

    def take(self, cost, count, burst):
        if self.used + cost > burst:
            return False
        self.used += cost
        self.rate = Fraction(count, self.period)
        return True

    def time_until_used(self, tokens):
        return max(0, self.used - tokens) / self.rate
