-- Stores or reads hosts' reports, in a hash. docs/internals/fleet-reports.md describes its fields.
--
--   send MOST HOST KEEP LONGEST_KEEP REPORT
--     Replies 1, or 0 if MOST other hosts are sending theirs.
--   time
--     Replies with the time.
--   list MOST
--     Replies with a line for each host, "HOST TIME".
--   read LARGEST HOST...
--     Replies with "LENGTH LENGTH\n", "HOST TIME" and the report, for each that has one.

local IN_USE = 300000 -- milliseconds: a running host sends more often, so it is never evicted

local key, operation = KEYS[1], ARGV[1]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function text(number) return string.format('%.0f', number) end

-- When a host's report was stored. Nothing if it has none, or that has expired.
local function stored_at(host)
  if #host ~= 16 or not string.find(host, '^[0-9a-f]+$') then return end
  if redis.call('HSTRLEN', key, host) > 26 then return end
  local at, keep = string.match(redis.call('HGET', key, host) or '', '^(%d+) (%d+)$')
  if at and math.abs(now - tonumber(at)) < tonumber(keep) then return tonumber(at) end
end

-- The hosts, latest first, and their times. Other fields are deleted.
local function sweep()
  local fields, hosts, times = redis.call('HKEYS', key), {}, {}
  for _, field in ipairs(fields) do
    times[field] = stored_at(field)
    if times[field] then hosts[#hosts + 1] = field end
  end
  for _, field in ipairs(fields) do
    if not times[string.match(field, '^(%x+):report$') or field] then
      redis.call('HDEL', key, field)
    end
  end
  table.sort(hosts, function(one, other) return times[one] > times[other] end)
  return hosts, times
end

local function send()
  local most, host = tonumber(ARGV[2]), ARGV[3]
  if not stored_at(host) then
    local hosts, times = sweep()
    for i = #hosts, most, -1 do
      if now - times[hosts[i]] < IN_USE then return '0' end
      redis.call('HDEL', key, hosts[i], hosts[i] .. ':report')
    end
  end
  redis.call('HSET', key, host, text(now) .. ' ' .. ARGV[4], host .. ':report', ARGV[6])
  redis.call('PEXPIRE', key, ARGV[5])
  return '1'
end

local function list()
  local hosts, times = sweep()
  local lines = {}
  for i = 1, math.min(#hosts, tonumber(ARGV[2])) do
    lines[i] = hosts[i] .. ' ' .. text(times[hosts[i]])
  end
  return table.concat(lines, '\n')
end

local function read()
  local largest, reply = tonumber(ARGV[2]), {}
  for i = 3, #ARGV do
    local at = stored_at(ARGV[i])
    if at then
      local head = ARGV[i] .. ' ' .. text(at)
      -- What is cut is still too long to be taken for a report.
      local report = string.sub(redis.call('HGET', key, ARGV[i] .. ':report') or '', 1, largest + 1)
      reply[#reply + 1] = text(#head) .. ' ' .. text(#report) .. '\n' .. head .. report
    end
  end
  return table.concat(reply)
end

local size = redis.pcall('HLEN', key)
if type(size) == 'table' then
  if not string.find(size.err, 'WRONGTYPE') then return size end
  redis.call('DEL', key)
end

if operation == 'send' then return send() end
if operation == 'list' then return list() end
if operation == 'time' then return text(now) end
return read()
