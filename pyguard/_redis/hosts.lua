-- Records that the host ARGV[1] is alive, and replies with the number of hosts that are.
-- It writes before it deletes, so it fails on a server that is read-only or out of memory.

local LIFE = 10000 -- milliseconds

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local added = redis.pcall('ZADD', KEYS[1], now, ARGV[1])
if type(added) == 'table' then
  if not string.find(added.err, 'WRONGTYPE') then return added end
  redis.call('DEL', KEYS[1])
  redis.call('ZADD', KEYS[1], now, ARGV[1])
end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - LIFE)
redis.call('ZREMRANGEBYSCORE', KEYS[1], now + LIFE, '+inf') -- from before the clock stepped back
redis.call('PEXPIRE', KEYS[1], LIFE)
return redis.status_reply(tostring(redis.call('ZCARD', KEYS[1])))
