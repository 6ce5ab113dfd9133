-- Prepended to every script. Redis does not roll back a failed script, so each script reads and computes
-- first, and its first write is a command that Redis refuses when it is out of memory.

local args = cmsgpack.unpack(ARGV[1])
local server_time = redis.call('TIME')
local now_ms = server_time[1] * 1000 + math.floor(server_time[2] / 1000)
local renamed_keys = {}

-- Lua's default conversion formats large numbers with an exponent.
local function format_integer(number)
  return string.format('%.0f', number)
end

-- Renames a key of another type, which would otherwise fail every later write with WRONGTYPE.
local function ensure_key_type(key, expected_type)
  local actual_type = redis.call('TYPE', key).ok
  if actual_type ~= expected_type and actual_type ~= 'none' then
    local hash_tag = string.find(key, '{', 1, true) and '' or ':{' .. key .. '}' -- Keeps the Cluster slot.
    renamed_keys[#renamed_keys + 1] = key .. ':wrong-type:' .. format_integer(now_ms) .. hash_tag
    redis.call('RENAME', key, renamed_keys[#renamed_keys])
  end
end

-- A deduplication marker is an 8-byte digest and a 2-byte day number, appended to a bucket (a hash field).
-- This takes a fifteenth of the memory of one key per marker.
local MARKER_BYTES, MAX_MARKERS_PER_BUCKET, DAY_MS = 10, 2048, 86400000

-- Returns nil for a duplicate, and otherwise a function that stores the marker.
local function prepare_marker(key, marker)
  ensure_key_type(key, 'hash')
  local markers = redis.call('HGET', key, marker.bucket) or ''
  if string.find(markers, marker.digest, 1, true) then
    return nil
  end
  -- Expiry is relative to received_at, so an outbox replay keeps the markers that were valid at receipt.
  local oldest_day = math.floor(math.min(now_ms, marker.received_at) / DAY_MS - marker.retention_days)
  local offset = math.max(1, #markers - (MAX_MARKERS_PER_BUCKET - 1) * MARKER_BYTES + 1)
  while offset + MARKER_BYTES - 1 <= #markers and struct.unpack('>H', markers, offset + 8) < oldest_day do
    offset = offset + MARKER_BYTES
  end
  markers = string.sub(markers, offset) .. marker.digest .. struct.pack('>H', math.floor(now_ms / DAY_MS))
  return function()
    redis.call('HSET', key, marker.bucket, markers)
    redis.call('PEXPIRE', key, marker.ttl_ms)
  end
end

