-- Adds sensors to the sensor set until it reaches the limit.
-- Returns {for each sensor 1 if it is in the set or 0, the renamed keys}.

ensure_key_type(KEYS[1], 'zset')
local statuses = {}
for i, sensor in ipairs(args.sensors) do
  local sensor_id, received_at = unpack(sensor)
  local is_accepted = redis.call('ZSCORE', KEYS[1], sensor_id) or redis.call('ZCARD', KEYS[1]) < args.limit
  if is_accepted then
    redis.call('ZADD', KEYS[1], 'NX', received_at, sensor_id)
  end
  statuses[i] = is_accepted and 1 or 0
end
return { statuses, renamed_keys }
