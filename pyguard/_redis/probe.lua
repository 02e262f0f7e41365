-- Does what bucket.lua does to a key, and leaves nothing. It fails on a server that is read-only
-- or out of memory, and for a user who lacks one of the commands.

redis.call('TIME')
redis.call('SET', KEYS[1], '', 'PX', 1000)
redis.call('GET', KEYS[1])
redis.call('PTTL', KEYS[1])
redis.call('DEL', KEYS[1])
return redis.status_reply('OK')
