"""The registry of a guard's rules, limiters and breakers, and the compiler of rules."""
