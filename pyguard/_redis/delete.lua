-- Deletes a key, as a script, which is all that a Client sends.

return redis.call('DEL', KEYS[1])
