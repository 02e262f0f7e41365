-- Stores one host's snapshot of a semaphore, and gives its waiters the slots that are theirs.
--
-- The key is a hash with a field for each host:  VERSION HEARD_AT HOLDERS,WAITERS
-- A holder is 28 hex digits, for its ticket and its key. A waiter has 12 more, for its place in the
-- fleet's queue. The field "places" counts those. "resumes_at" ends a pause and "recovers_at" a
-- recovery: see below.
--
-- ARGV[8] and ARGV[9] are the host's holders and waiters, without places.
-- The reply is  IN_USE WAITING PHASE HOLDERS,  where the holders are this host's. The phase is 2 in
-- a pause, 1 in a recovery, and otherwise 0.

local key, host, version = KEYS[1], ARGV[1], tonumber(ARGV[2])
local limit, per_key = tonumber(ARGV[3]), tonumber(ARGV[4]) -- each -1 where there is none
local share = tonumber(ARGV[5]) -- this host's, of the limit
local life = tonumber(ARGV[6]) -- the milliseconds for which a silent host keeps its slots
local answered = tonumber(ARGV[7]) -- the last version that was, or 0. Versions count microseconds.
local KEPT = 24 * 3600 * 1000 -- milliseconds, so that a missing key is a sign of lost data
local HOLDER, WAITER = 28, 40
-- These bound the time that a call takes. A host's later waiters get places as its earlier ones go.
local FLEET_PLACES, OWN_PLACES = 2000, 16

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function split(text, size)
  local entries = {}
  for i = 1, math.floor(#text / size) do
    entries[i] = string.sub(text, (i - 1) * size + 1, i * size)
  end
  return entries
end

local function key_of(entry) return string.sub(entry, 17, HOLDER) end

local fields = redis.pcall('HGETALL', key)
if fields.err then
  if not string.find(fields.err, 'WRONGTYPE') then return fields end
  redis.call('DEL', key)
  fields = {}
end

local own, others = { version = 0, holders = '', waiters = '' }, {}
local numbers, in_use, waiting = { places = 0, resumes_at = 0, recovers_at = 0 }, 0, 0
for i = 1, #fields, 2 do
  local name, value = fields[i], fields[i + 1]
  local its_version, heard_at, at = string.match(value, '^(%d+) (%d+) ()')
  local comma = at and string.find(value, ',', at, true)
  if numbers[name] then
    numbers[name] = #value <= 15 and tonumber(string.match(value, '^%d+$') or 0) or 0
  elseif not comma or #heard_at > 15 or math.abs(now - tonumber(heard_at)) >= life then
    redis.call('HDEL', key, name)
  else
    local its = {
      version = tonumber(its_version),
      silence = now - tonumber(heard_at),
      holders = string.sub(value, at, comma - 1),
      waiters = string.sub(value, comma + 1),
    }
    if name == host then
      own = its
    else
      others[#others + 1] = its
      in_use = in_use + math.floor(#its.holders / HOLDER)
      waiting = waiting + math.floor(#its.waiters / WAITER)
    end
  end
end

local places, resumes_at, recovers_at = numbers.places, numbers.resumes_at, numbers.recovers_at

-- Redis has lost the key, and any slot may be in use. Give none until every host has had to renew.
if #fields == 0 and answered > 0 and (version - answered) / 1000 < KEPT - life then
  resumes_at = now + math.floor(life * 0.2)
end
local is_paused = resumes_at > now and resumes_at < now + life

local holders, waiters = split(own.holders, HOLDER), split(own.waiters, WAITER)
local is_news = version > own.version -- the workers of a host call on connections of their own
if is_news then
  local known = {}
  for _, list in ipairs({ holders, waiters }) do
    for _, entry in ipairs(list) do known[string.sub(entry, 1, HOLDER)] = entry end
  end
  holders, waiters = split(ARGV[8], HOLDER), {}
  for _, entry in ipairs(holders) do
    -- After an outage or a loss of data, other hosts too may hold slots that were not granted here.
    -- Until all have had time to say so, each gets no more than its share, as in the outage.
    if known[entry] ~= entry then recovers_at = now + math.floor(life * 0.4) end
  end
  for _, entry in ipairs(split(ARGV[9], HOLDER)) do
    if not known[entry] then
      places = (places + 1) % 1000000000000
      known[entry] = string.format('%s%012d', entry, places)
    end
    local list = #known[entry] == HOLDER and holders or waiters -- the host has yet to hear of it
    list[#list + 1] = known[entry]
  end
end
in_use = in_use + #holders
local is_recovering = recovers_at > now and recovers_at < now + life

-- Go down the fleet's queue. Another host's waiter has its slot kept for it until that host calls.
if is_news and not is_paused and #waiters > 0 and (limit < 0 or in_use < limit) then
  local queue, is_own, of_key = {}, {}, {}
  local function join(entry)
    queue[#queue + 1] = string.sub(entry, HOLDER + 1) .. entry
    return queue[#queue]
  end
  local function count(entry) of_key[key_of(entry)] = (of_key[key_of(entry)] or 0) + 1 end
  for _, entry in ipairs(waiters) do is_own[join(entry)] = true end
  for _, entry in ipairs(holders) do count(entry) end
  for _, its in ipairs(others) do
    if its.silence < life * 0.2 then -- or its waiters are passed over, and keep their places
      for _, entry in ipairs(split(its.waiters, WAITER)) do join(entry) end
    end
    if per_key >= 0 then
      for _, entry in ipairs(split(its.holders, HOLDER)) do count(entry) end
    end
  end
  table.sort(queue)
  local taken = in_use
  waiters = {}
  for _, place in ipairs(queue) do
    local entry = string.sub(place, WAITER - HOLDER + 1)
    local has_turn = (limit < 0 or taken < limit)
      and (per_key < 0 or (of_key[key_of(entry)] or 0) < per_key)
      and not (is_own[place] and is_recovering and share >= 0 and #holders >= share)
    if has_turn then
      taken = taken + 1
      count(entry)
    end
    if is_own[place] and has_turn then
      holders[#holders + 1], in_use = string.sub(entry, 1, HOLDER), in_use + 1
    elseif is_own[place] then
      waiters[#waiters + 1] = entry
    end
  end
end

local held = table.concat(holders)
if is_news then
  local room = math.min(#waiters, math.max(FLEET_PLACES - waiting, OWN_PLACES))
  local value = string.format('%s %d %s,%s', ARGV[2], now, held, table.concat(waiters, '', 1, room))
  redis.call('HSET', key, host, value, 'places', string.format('%d', places),
    'resumes_at', string.format('%d', resumes_at), 'recovers_at', string.format('%d', recovers_at))
  redis.call('PEXPIRE', key, KEPT)
end
local phase = is_paused and 2 or is_recovering and 1 or 0
return string.format('%d %d %d %s', in_use, waiting + #waiters, phase, held)
