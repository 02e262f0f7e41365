"""Circuit breakers: the state machine, its window of results, voting and the retry budget."""
