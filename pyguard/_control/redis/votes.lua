-- Registers a host with its votes, in a hash. docs/internals/formats.md describes its fields.
--
--   vote LIFE REVISION HOST ABOUT
--     ABOUT is "HOSTNAME BREAKER...". Replies with a line: the revision, and the last ask if there
--     is one. Unless the revision is REVISION, the tally follows: a line with the number of hosts,
--     and one for each voter, "HOST BREAKER...".
--   ask LIFE
--     Asks the hosts for full reports. That is here so that it costs them no call to find out.
--   list LIFE
--     Replies with a line "hosts", and one for each, "HOST HOSTNAME BREAKER...".
--
-- The tally is stored, so that a poll costs the same however many hosts there are.

local LONGEST_VALUE, LONGEST_TALLY = 1000000, 12000000

local key, life = KEYS[1], tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function text(number) return string.format('%.0f', number) end

-- The age and the rest of a value that begins with a time. Nothing if it is junk or has expired.
local function parse(value)
  local at, rest = string.match(value and #value <= LONGEST_VALUE and value or '', '^(%d+) ([ -~]+)$')
  local age = at and now - tonumber(at)
  if age and -life < age and age < life then return age, rest end
end

-- The hosts that have not expired, sorted, and what each has said. Other fields are deleted.
local function living_hosts()
  local all, hosts, abouts = redis.call('HGETALL', key), {}, {}
  for i = 1, #all, 2 do
    local field = all[i]
    local age, about = parse(all[i + 1])
    if age and #field == 16 and string.find(field, '^[0-9a-f]+$') then
      hosts[#hosts + 1], abouts[field] = field, about
    elseif field ~= 'tally' and field ~= 'counted' and field ~= 'asked' then
      redis.call('HDEL', key, field)
    end
  end
  table.sort(hosts)
  return hosts, abouts
end

local function count()
  local hosts, abouts = living_hosts()
  local lines, size = { text(#hosts) }, 0
  for _, host in ipairs(hosts) do
    local space = string.find(abouts[host], ' ', 1, true)
    if space and size < LONGEST_TALLY then
      lines[#lines + 1] = host .. string.sub(abouts[host], space)
      size = size + #lines[#lines]
    end
  end
  return table.concat(lines, '\n')
end

local host, about = ARGV[4] or '', ARGV[5]
local stored = redis.pcall('HMGET', key, 'counted', host, 'asked')
if stored.err then
  if not string.find(stored.err, 'WRONGTYPE') then return stored end
  redis.call('DEL', key)
  stored = {}
end

if ARGV[1] == 'ask' then
  redis.call('HSET', key, 'asked', text(time[1] * 1000000 + time[2]))
  redis.call('PEXPIRE', key, ARGV[2])
  return 'asked'
end

if ARGV[1] == 'list' then
  local hosts, abouts = living_hosts()
  for i, each in ipairs(hosts) do hosts[i] = each .. ' ' .. abouts[each] end
  return 'hosts\n' .. table.concat(hosts, '\n')
end

local age, said = parse(stored[2])
if said ~= about or age > life / 4 then
  redis.call('HSET', key, host, text(now) .. ' ' .. about)
  redis.call('PEXPIRE', key, ARGV[2])
end
local counted_ago, revision = parse(stored[1])
if said ~= about or not counted_ago or counted_ago > life / 4 then
  local tally = count()
  if not revision or tally ~= redis.call('HGET', key, 'tally') then
    revision = text(time[1] * 1000000 + time[2])
    redis.call('HSET', key, 'tally', tally)
  end
  redis.call('HSET', key, 'counted', text(now) .. ' ' .. revision)
end
local asked = string.match(string.sub(stored[3] or '', 1, 16), '^%d+')
local line = revision .. (asked and ' ' .. asked or '') .. '\n'
if revision == ARGV[3] then return line end
return line .. string.sub(redis.call('HGET', key, 'tally') or '', 1, 14000000)
