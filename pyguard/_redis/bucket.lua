-- Token buckets, with the arithmetic of bucket.pxd on Redis's clock.
--
-- ARGV[1] is the operation, and ARGV[i + 1] describes KEYS[i]: see _describe in script_call.pyx.
-- The reply is one line, with "granted microseconds ticks 0" for each key: the middle two are its
-- debt. If that drains at another count than the caller's, it is "0 microseconds parts count".
--
-- A double holds 53 bits, so every amount is a pair: whole microseconds, and ticks left over.
-- A key's value is "written-at microseconds COUNTparts span". It keeps the debt and not the time
-- when it is paid off, so that a step back of Redis's clock locks nobody out. Parts are seven
-- digits, of a microsecond. Release 0.1 has its ticks in that field, and no count. It caps the
-- field at a microsecond, so each release reads the other's values.

local TAKE, LOOK, REFUND, UNDO, LEASE = '0', '1', '2', '3', '4'
local LONGEST_WAIT, LONGEST_FILL, PARTS = 86400e6, 50 * 365 * 86400e6, 1e7
-- A host may reserve a quarter of what is not yet reserved of the next 200 ms, so hosts take
-- turns. One that comes just after many others still gets half its share of those 200 ms. However
-- many they are, each gets one token if it comes within a second.
local HORIZON, TURN, LAST_CHANCE = 200e3, 0.25, 1e6

local operation = ARGV[1]
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local ceil, floor, min, max = math.ceil, math.floor, math.min, math.max

-- The same tokens at another count, never rounded up: microseconds, and the rest in `units` of one.
local function convert(us, count, new_count, units)
  us = us * (count / new_count) * (1 - 2 ^ -50)
  return floor(us), floor(us % 1 * units)
end

local function load(key, description)
  local per_us, own_span, full_us, full_ticks, price_us, price_ticks, extra, shadow, hosts, own =
    struct.unpack('<dddddddddd', description)
  local b = { -- all at once: a table that grows is copied each time
    key = key, us = 0, ticks = 0, granted = 0, dirty = false, per_us = per_us, span = own_span,
    full_us = full_us, full_ticks = full_ticks, price_us = price_us, price_ticks = price_ticks,
    extra = extra, shadow = shadow, hosts = hosts, count = own, other = false,
  }
  local value = redis.pcall('GET', key)
  if not value then return b end
  if type(value) == 'table' and not string.find(value.err, 'WRONGTYPE') then error(value.err) end
  local at, us, rest, span
  if type(value) == 'string' then
    at, us, rest, span = string.match(value, '^(%d+) (%d+) (%d+) ([1-9]%d*)$')
  end
  b.dirty = true
  if not at or #value > 80 or #rest > 22 then return b end -- junk: start again
  at, span = tonumber(at), tonumber(span)
  us = us - max(0, now - at)
  if us < 0 then return b end
  -- Release 0.1 rescales a bucket whose span is not its own, so the span changes only with the
  -- count, or if it is too short. is_too_short in ratelimit/intervals.pxd states that rule.
  local is_too_short = span + LONGEST_WAIT * 1e3 < own_span
  if is_too_short and #rest <= 7 then us = ceil(us * (own_span / span)) end
  if us > max(full_us, min(span * 1.02e-3, LONGEST_FILL)) + 2.02 * LONGEST_WAIT then
    b.us, b.ticks = full_us, full_ticks -- junk too: is_junk in shm/entry.pxd states the rule
    return b
  end
  b.dirty = now < at
  local count, parts = own, min(tonumber(rest), per_us - 1) * PARTS / per_us
  if #rest > 7 then
    count, parts = max(1, tonumber(string.sub(rest, 1, -8))), tonumber(string.sub(rest, -7))
  end
  b.us, b.ticks = us, min(floor(parts * per_us / PARTS + 0.5), per_us - 1)
  if count == own and not is_too_short then b.span = span end
  if count ~= own or us > full_us + LONGEST_WAIT then
    b.other = { count = count, us = us, parts = floor(parts), span = span }
    b.us, b.ticks = convert(us + parts / PARTS, count, own, per_us)
  end
  return b
end

local function add(b, us, ticks)
  ticks = b.ticks + ticks
  local carry = floor(ticks / b.per_us)
  b.us, b.ticks, b.dirty = b.us + us + carry, ticks - carry * b.per_us, true
  if b.us < 0 then b.us, b.ticks = 0, 0 end
end

-- The ticks by which the debt is under what fills the bucket plus `us`: exact wherever it is small.
local function room(b, us)
  return (b.full_us + us - b.us) * b.per_us + (b.full_ticks - b.ticks)
end

local function can_pay(b) -- `extra` is how far ahead it may reserve
  return room(b, b.extra - b.price_us) >= b.price_ticks
end

-- As _still_owed in charges.pyx. `extra` is what the debt would be had nobody come since.
local function undo(b)
  local us, ticks = b.price_us, b.price_ticks
  if b.us > b.extra + 1000 and room(b, 0) < 0 then us = us - (b.us - b.extra) end
  if us > b.extra then us, ticks = b.extra, 0 end
  if us >= 0 then add(b, -us, -ticks) end
end

local function lease(b) -- `extra` is how many times the price it wants
  local price, left = b.price_us * b.per_us + b.price_ticks, room(b, 0)
  if left >= price then
    b.granted = min(b.extra, ceil(floor(left / price) / 2)) -- half is left for other hosts
  elseif room(b, LAST_CHANCE) >= price then
    local share = min(HORIZON * b.per_us / max(2, b.hosts), room(b, 1.5 * HORIZON)) / 2
    b.granted = min(b.extra, max(1, floor(max(share, room(b, HORIZON) * TURN) / price)))
  end
  if b.granted > 0 then add(b, 0, b.granted * price) end
end

-- The value to store: a count, microseconds, parts and a span.
local function stored(b)
  local other = b.other
  if not other then return b.count, b.us, floor(b.ticks * PARTS / b.per_us + 0.5), b.span end
  if operation == REFUND or operation == UNDO then
    other.us, other.parts = convert(b.us + b.ticks / b.per_us, b.count, other.count, PARTS)
  end
  return other.count, other.us, other.parts, other.span
end

local function save(key, count, us, parts, span)
  if us == 0 and parts == 0 then return redis.call('DEL', key) end
  local value = string.format('%d %d %d%07d %d', now, us, count, parts, span)
  redis.call('SET', key, value, 'PX', string.format('%d', floor(us / 1000) + 2))
end

local buckets, enough, reply = {}, true, {}
for i, key in ipairs(KEYS) do
  buckets[i] = load(key, ARGV[i + 1])
  if operation == TAKE and buckets[i].shadow == 0 and not can_pay(buckets[i]) then enough = false end
end
for i, b in ipairs(buckets) do
  if operation == TAKE and enough and can_pay(b) then
    b.granted = 1
    add(b, b.price_us, b.price_ticks)
  elseif operation == REFUND then
    add(b, b.price_us > b.full_us and -math.huge or -b.price_us, -b.price_ticks)
  elseif operation == UNDO then
    undo(b)
  elseif operation == LEASE then
    lease(b)
  end
  if b.granted > 0 then b.other = false end
  local count, us, parts, span = stored(b)
  if operation ~= LOOK and (b.dirty or us > 0 and redis.call('PTTL', b.key) == -1) then
    save(b.key, count, us, parts, span)
  end
  if b.other then
    reply[i] = string.format('0 %d %d %d', us, parts, count)
  else
    reply[i] = string.format('%d %d %d 0', b.granted, us, b.ticks)
  end
end
return redis.status_reply(table.concat(reply, ' '))
