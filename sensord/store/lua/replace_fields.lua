-- Sets and deletes fields in one day's summaries, distributions and events, unless an expected value has
-- changed. Returns 1 if it wrote, and otherwise 0.

local days_key, summaries_key, distributions_key = KEYS[4], KEYS[1], KEYS[2]

for field, value in pairs(args.expected) do
  if (redis.call('HGET', distributions_key, field) or '') ~= value then
    return 0
  end
end
local ttl_ms = redis.call('PTTL', summaries_key)
-- Fields are set before others are deleted, because a key that becomes empty loses its TTL.
for i, values in ipairs(args.values) do
  for field, value in pairs(values) do
    redis.call('HSET', KEYS[i], field, value)
  end
  if ttl_ms > 0 and redis.call('PTTL', KEYS[i]) == -1 then
    redis.call('PEXPIRE', KEYS[i], format_integer(ttl_ms))
  end
end
for i, fields in ipairs(args.deleted) do
  for _, field in ipairs(fields) do
    redis.call('HDEL', KEYS[i], field)
  end
end
if redis.call('EXISTS', KEYS[1], KEYS[2], KEYS[3]) == 0 then
  redis.call('ZREM', days_key, args.day)
end
return 1
