-- Reads or writes the live config, a hash. docs/internals/formats.md describes its fields.
--
--   read LIFE STAMP KNOWN [KIND LARGEST]...
--     Replies with a line, the stamp: "ROOT REVISION FIELDS". Unless that is STAMP, each entry of
--     those kinds follows, as "LENGTH LENGTH\n", its field and its value. If KNOWN has
--     " FIELD=VERSION:LENGTH ", the caller has that value: it is left out, and its length is -1.
--   write LIFE [FIELD SEEN VERSION JSON]...
--     SEEN is the version that the field must still have, or "-" for no field. VERSION is "=N" for
--     N, ">N" for the clock but at least N, or "-" to delete. Replies with each version, or 0.

local DAY = 86400000 -- milliseconds
local LONGEST_FIELD, LONGEST_REPLY = 1024, 12000000

local key, life = KEYS[1], tonumber(ARGV[2])

local function text(number) return string.format('%.0f', number) end

local function whole(value)
  return value and #value <= 15 and string.find(value, '^%d+$') and tonumber(value) or 0
end

local function version_in(value) return string.match(string.sub(value, 1, 20), '^%d*') end

local function clock()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local head = redis.pcall('HMGET', key, 'root', 'revision')
if head.err then
  if not string.find(head.err, 'WRONGTYPE') then return head end
  redis.call('DEL', key)
  head = {}
end
local root, revision = whole(head[1]), whole(head[2])

local function make_root()
  if root == 0 then
    root = clock()
    redis.call('HSET', key, 'root', text(root))
  end
end

local function read()
  local fields = redis.call('HLEN', key)
  if fields > 0 and root == 0 then
    make_root()
    fields = redis.call('HLEN', key)
  end
  -- Once a day, so that a poll writes nothing.
  if fields > 0 and redis.call('PTTL', key) < life - DAY then redis.call('PEXPIRE', key, ARGV[2]) end
  -- The number of fields shows an HDEL by hand.
  local stamp = text(root) .. ' ' .. text(revision) .. ' ' .. text(fields)
  local reply, size = { stamp, '\n' }, 0
  if stamp == ARGV[3] then return table.concat(reply) end
  local largest = {}
  for i = 5, #ARGV, 2 do largest[ARGV[i]] = tonumber(ARGV[i + 1]) end
  local all = redis.call('HGETALL', key)
  for i = 1, #all, 2 do
    local field = all[i]
    local most = #field <= LONGEST_FIELD and largest[string.match(field, '^[^/]*/?')]
    if most and size < LONGEST_REPLY then
      local value, length = all[i + 1], '-1'
      local name = ' ' .. field .. '=' .. version_in(value) .. ':' .. text(#value) .. ' '
      if string.find(ARGV[4], name, 1, true) then
        value = ''
      else
        if #value > most then value = string.sub(value, 1, most) end -- still too long to parse
        length = text(#value)
      end
      reply[#reply + 1] = text(#field) .. ' ' .. length .. '\n' .. field
      size = size + #reply[#reply] + #value
      reply[#reply + 1] = value
    end
  end
  return table.concat(reply)
end

local function write()
  local now, versions, has_changed = clock(), {}, false
  for i = 3, #ARGV, 4 do
    local field, how, json = ARGV[i], string.sub(ARGV[i + 2], 1, 1), ARGV[i + 3]
    local old, version = redis.call('HGET', key, field), 0
    if (old and version_in(old) or '-') == ARGV[i + 1] then
      has_changed = true
      if how == '-' then
        redis.call('HDEL', key, field)
      else
        version = math.max(tonumber(string.sub(ARGV[i + 2], 2)), how == '>' and now or 0)
        redis.call('HSET', key, field, text(version) .. (json == '' and '' or ' ' .. json))
      end
    end
    versions[#versions + 1] = text(version)
  end
  if has_changed then
    make_root()
    -- Not a plain count, which a replica that missed some writes would repeat after a failover.
    local is_ahead = now <= revision and revision < now + DAY
    redis.call('HSET', key, 'revision', text(is_ahead and revision + 1 or now))
    redis.call('PEXPIRE', key, ARGV[2])
  end
  return table.concat(versions, ' ')
end

if ARGV[1] == 'read' then return read() end
return write()
