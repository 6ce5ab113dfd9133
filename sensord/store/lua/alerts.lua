-- Publishes alerts and saves the evaluator state, by a compare-and-set on the state's revision.
-- Returns nil if args.revision is stale. Otherwise, also when it is retried, returns for each delivery cursor
-- (KEYS[6] onward) the number of undelivered alerts that were trimmed from the stream.

local stream_key, open_alerts_key, state_key, history_key, index_key = unpack(KEYS)
local MAX_EXTRA_TRIM_COUNT = 1000
ensure_key_type(stream_key, 'stream')
ensure_key_type(open_alerts_key, 'hash')
ensure_key_type(state_key, 'hash')
ensure_key_type(history_key, 'hash')
ensure_key_type(index_key, 'zset')

local cursors, dropped_counts = {}, {}
for i = 6, #KEYS do
  cursors[i - 5], dropped_counts[i - 5] = redis.call('GET', KEYS[i]) or '0-0', 0
end

local revision = redis.call('HGET', state_key, 'revision') or ''
if revision ~= args.revision then
  return revision == args.next_revision and dropped_counts or false
end
redis.call('HSET', state_key, 'revision', args.next_revision)

-- An alert without `fields` updates an episode, and one without `members` stays out of the history.
for _, alert in ipairs(args.alerts) do
  if alert.fields then
    redis.call('XADD', stream_key, '*', unpack(alert.fields))
  end
  if alert.is_open then
    redis.call('HSET', open_alerts_key, alert.episode, alert.json)
  else
    redis.call('HDEL', open_alerts_key, alert.episode)
  end
  if alert.members then
    redis.call('HSET', history_key, alert.episode, alert.json)
    redis.call('ZADD', index_key, 0, alert.members[1], 0, alert.members[2])
  end
end

-- An empty value deletes the field.
for field, value in pairs(args.changes) do
  if value == '' then
    redis.call('HDEL', state_key, field)
  else
    redis.call('HSET', state_key, field, value)
  end
end

local function is_after(stream_id, cursor)
  local time, sequence = string.match(stream_id, '(%d+)-(%d+)')
  local cursor_time, cursor_sequence = string.match(cursor, '(%d+)-(%d+)')
  local difference = time - (cursor_time or 0)
  return difference > 0 or (difference == 0 and sequence - cursor_sequence > 0)
end

-- Trim to args.max_length, but keep undelivered alerts up to args.max_undelivered_length.
local length = redis.call('XLEN', stream_key)
for _ = 1, math.min(length - args.max_length, #args.alerts + MAX_EXTRA_TRIM_COUNT) do
  local oldest_id = redis.call('XRANGE', stream_key, '-', '+', 'COUNT', 1)[1][1]
  for i, cursor in ipairs(cursors) do
    if is_after(oldest_id, cursor) then
      if length <= args.max_undelivered_length then
        return dropped_counts
      end
      dropped_counts[i] = dropped_counts[i] + 1
    end
  end
  length = length - redis.call('XDEL', stream_key, oldest_id)
end
return dropped_counts
