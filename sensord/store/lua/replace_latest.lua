-- Replaces or deletes a sensor's latest entry, unless a newer one has been written.

local latest_key, state_key = unpack(KEYS)

if redis.call('HGET', latest_key, 'recorded_at') == args.recorded_at then
  local ttl_ms = redis.call('PTTL', latest_key)
  redis.call('DEL', latest_key)
  redis.call('HDEL', state_key, 'stepped_back', 'latest_seq')
  if #args.fields > 0 then
    redis.call('HSET', latest_key, unpack(args.fields))
    if ttl_ms > 0 then
      redis.call('PEXPIRE', latest_key, format_integer(ttl_ms))
    end
  end
end
