-- Token buckets, with the arithmetic of bucket.pxd on Redis's clock.
--
-- ARGV[1] is the operation, and ARGV[2] has a Description (script_call.pyx) for each key. Every
-- operation first adds the debit that the host owes the key. The reply has four doubles for each
-- key: what was granted, its debt in microseconds and ticks, and 0. If the debt drains at another
-- count than the caller's, they are 0, microseconds, parts and that count.
--
-- A double holds 53 bits, so every amount is a pair: whole microseconds, and ticks left over.
-- A key's value is "written-at microseconds COUNTparts span". It keeps the debt and not the time
-- when it is paid off, so that a step back of Redis's clock locks nobody out. Parts are seven
-- digits, of a microsecond. Release 0.1 has its ticks in that field, and no count. It caps the
-- field at a microsecond, so each release reads the other's values.
--
-- A calendar window's debt is its tokens used, which never drain. Its pairs are whole tokens and
-- ten-thousandths, and its value is "12.5000". A ban is a key that expires when the ban does.
--
-- Each call builds every function and table afresh, so there are few of either.

local operation = ARGV[1]
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local floor = math.floor

-- The same tokens at another count, never rounded up: microseconds, and the rest in `units` of one.
local function convert(us, count, new_count, units)
  us = us * (count / new_count) * (1 - 2 ^ -50)
  return floor(us), floor(us % 1 * units)
end

-- Returns a value's debt and span, whether it must be rewritten, and the debt as another count has
-- it, if that one wrote it.
local function parse(value, per_us, own_span, full_us, full_ticks, own)
  local LONGEST_WAIT, LONGEST_FILL, PARTS = 86400e6, 50 * 365 * 86400e6, 1e7
  local at, us, rest, span = string.match(value, '^(%d+) (%d+) (%d+) ([1-9]%d*)$')
  if not at or #value > 80 or #rest > 22 then return 0, 0, own_span, true end -- junk
  local elapsed = now - at
  us, span = elapsed > 0 and us - elapsed or us + 0.0, span + 0.0
  if us < 0 then return 0, 0, own_span, true end
  local count, parts
  if #rest <= 7 then
    count, parts = own, math.min(rest + 0, per_us - 1) * PARTS / per_us
  elseif #rest <= 15 then -- a double holds it, which saves reading two numbers
    local both = rest + 0.0
    parts = both % PARTS
    count = (both - parts) / PARTS
  else
    count, parts = string.sub(rest, 1, -8) + 0.0, string.sub(rest, -7) + 0.0
  end
  -- Release 0.1 rescales a bucket whose span is not its own, so the span changes only with the
  -- count, or if it is too short. is_too_short in ratelimit/intervals.pxd states that rule.
  local is_too_short = span + LONGEST_WAIT * 1e3 < own_span
  if is_too_short and #rest <= 7 then us = math.ceil(us * (own_span / span)) end
  if span > 2e3 * LONGEST_FILL then span = 2e3 * LONGEST_FILL end -- so that it fits an integer
  local kept_span = count == own and not is_too_short and span or own_span
  if count == own and us <= full_us + LONGEST_WAIT then
    local ticks = parts > 0 and math.min(floor(parts * per_us / PARTS + 0.5), per_us - 1) or 0
    return us, ticks, kept_span, elapsed < 0
  end
  if us > math.max(full_us, math.min(span * 1.02e-3, LONGEST_FILL)) + 2.02 * LONGEST_WAIT then
    return full_us, full_ticks, own_span, true -- junk too: see is_junk in shm/entry.pxd
  end
  local other = { count = math.max(1, count), us = us, parts = floor(parts), span = span }
  us, parts = convert(us + parts / PARTS, other.count, own, per_us)
  return us, parts, kept_span, elapsed < 0, other
end

-- Runs the operation on KEYS[i], and returns its reply. A trial writes nothing, and returns whether
-- the key lets a TAKE go ahead.
local function run(i, value, may_take, is_trial)
  local TAKE, LOOK, REFUND, UNDO, LEASE, CHARGE = '0', '1', '2', '3', '4', '6' -- '5': only the debit
  local ROLLING, CALENDAR, BAN = 0, 1, 2
  local per_us, span, full_us, full_ticks, count, price_us, price_ticks, extra, shadow, hosts,
    debit_us, debit_ticks, deepest, kind = struct.unpack('<dddddddddddddd', ARGV[2], 112 * i - 111)
  local key = KEYS[i]
  local us, ticks, granted, dirty, other = 0, 0, 0, false, nil
  if kind == BAN then
    local ms = value == 'ban' and redis.call('PTTL', key) or 0
    if ms < 0 or ms > 366 * 86400e3 then ms = 0 end -- junk
    if operation == REFUND then
      ms = 0
      redis.call('DEL', key)
    elseif ms == 0 and debit_us >= 1000 then -- another host's ban is never lengthened
      ms = floor(debit_us / 1000)
      redis.call('SET', key, 'ban', 'PX', string.format('%d', ms))
    end
    if is_trial then return ms == 0 end
    return struct.pack('<dddd', 0, ms * 1000, 0, 0)
  elseif value and kind == ROLLING then
    us, ticks, span, dirty, other = parse(value, per_us, span, full_us, full_ticks, count)
  elseif value then
    local tokens, fraction = string.match(value, '^(%d+)%.(%d%d%d%d)$')
    if tokens and #tokens <= 15 then us, ticks = tokens + 0.0, fraction + 0.0 end
  end

  if debit_us + debit_ticks > 0 and us < deepest then
    us, ticks, dirty, other = us + debit_us, ticks + debit_ticks, true, nil
    if us >= deepest then us, ticks = deepest, 0 end
  end

  if operation == TAKE then -- `extra` is how far ahead it may reserve
    local can_pay = (full_us + extra - price_us - us) * per_us + (full_ticks - ticks) >= price_ticks
    if is_trial then return can_pay or shadow == 1 end
    if can_pay and may_take then us, ticks, granted = us + price_us, ticks + price_ticks, 1 end
  elseif operation == REFUND then
    us, ticks, dirty = us - price_us, ticks - price_ticks, true
  elseif operation == UNDO then
    -- As _still_owed in charges.pyx. `extra` is what the debt would be had nobody come since.
    if us > extra + 1000 and (full_us - us) * per_us + (full_ticks - ticks) < 0 then
      price_us = price_us - (us - extra)
    end
    if price_us > extra then price_us, price_ticks = extra, 0 end
    if price_us >= 0 then us, ticks, dirty = us - price_us, ticks - price_ticks, true end
  elseif operation == CHARGE then -- `extra` is the most debt
    us, ticks, granted = math.min(us + price_us, extra), ticks + price_ticks, 1
    -- A debt over a day beyond its span would be taken for junk.
    if kind == ROLLING and us > deepest then span = math.max(span, us * 1000) end
  elseif operation == LEASE then -- `extra` is how many times the price it wants
    -- A host may reserve a quarter of what is not yet reserved of the next 200 ms, so hosts take
    -- turns. One that comes just after many others still gets half its share of those 200 ms.
    -- However many they are, each gets one token if it comes within a second.
    local horizon, turn, last_chance = 200e3 * per_us, 0.25, 1e6 * per_us
    local min, max = math.min, math.max
    local price = price_us * per_us + price_ticks
    local left = (full_us - us) * per_us + (full_ticks - ticks)
    if left >= price then
      granted = min(extra, math.ceil(floor(left / price) / 2)) -- half is left for other hosts
    elseif left + last_chance >= price then
      local share = min(horizon / max(2, hosts), left + 1.5 * horizon) / 2
      granted = min(extra, max(1, floor(max(share, (left + horizon) * turn) / price)))
    end
    ticks = ticks + granted * price
  end
  if ticks < 0 or ticks >= per_us then
    local carry = floor(ticks / per_us)
    us, ticks = us + carry, ticks - carry * per_us
  end
  if us < 0 then us, ticks = 0, 0 end

  local parts, reply
  if other and granted == 0 then -- no token was taken, so the debt drains as it did
    if operation == REFUND or operation == UNDO then
      other.us, other.parts = convert(us + ticks / per_us, count, other.count, 1e7)
    end
    count, us, parts, span = other.count, other.us, other.parts, other.span
    reply = struct.pack('<dddd', 0, us, parts, count)
  else
    parts = ticks > 0 and floor(ticks * 1e7 / per_us + 0.5) or 0
    reply = struct.pack('<dddd', granted, us, ticks, 0)
  end

  if operation == LOOK and debit_us + debit_ticks == 0 then return reply end
  if granted > 0 or dirty or us > 0 and redis.call('PTTL', key) == -1 then
    if us == 0 and parts == 0 then
      redis.call('DEL', key)
    elseif kind == CALENDAR then -- `span` is the milliseconds to keep it
      span = math.max(span, math.min(redis.call('PTTL', key), 367 * 86400e3)) -- for every host
      redis.call('SET', key, string.format('%d.%04d', us, ticks), 'PX', string.format('%d', span))
    else
      value = string.format('%d %d %d%07d %d', now, us, count, parts, span)
      redis.call('SET', key, value, 'PX', string.format('%d', floor(us / 1000) + 2))
    end
  end
  return reply
end

if #KEYS == 1 then
  local value = redis.pcall('GET', KEYS[1])
  if type(value) ~= 'table' then return run(1, value, true) end
  return string.find(value.err, 'WRONGTYPE') and run(1, 'junk', true) or value
end
local values, may_take, replies = redis.call('MGET', (table.unpack or unpack)(KEYS)), true, {}
for i = 1, operation == '0' and #KEYS or 0 do
  may_take = may_take and run(i, values[i], true, true)
end
for i = 1, #KEYS do replies[i] = run(i, values[i], may_take) end
return table.concat(replies)
