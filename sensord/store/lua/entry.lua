-- Writes one entry to all of its sensor's keys unless it is a duplicate. hour_fields.py has the layouts.
-- Returns {1 if new or 0, the renamed keys}, or {2, the renamed keys, the edges of the covered intervals}
-- without writing if the entry's sums were computed for another coverage.

local entries_key, latest_key, state_key, markers_key, index_key, days_key, details_key = unpack(KEYS)
local HOUR_MS, MAX_SEQUENCE_RANGES = 3600000, 128
local SEQUENCE_RANGE_PATTERN = '^(%d+) (%d+) (%d+) (%d+) (%d+)$'
local COVERAGE = { format = '>I3I3', size = 6, max_gap = 0 }
local FRAGMENT = { format = '>I4I4I4dI2i4B', size = 27, max_gap = args.max_pause_ms }

local store_marker = prepare_marker(markers_key, args.marker)
if not store_marker then
  return { 0, renamed_keys }
end

-- Hash writes are buffered until everything is computed, and then take one HSET per key.
local updates, ttls = {}, {}

local function get_field(key, field, ttl_ms)
  if not ttls[key] then
    ensure_key_type(key, 'hash')
    ttls[key] = ttl_ms
  end
  return updates[key] and updates[key][field] or redis.call('HGET', key, field)
end

local function set_field(key, field, value)
  updates[key] = updates[key] or {}
  updates[key][field] = value
end

-- Returns the summaries, distributions and events keys.
local function get_day_keys(day_index)
  return unpack(KEYS, 5 + 3 * day_index, 7 + 3 * day_index)
end

-- Inserts a record, which starts with its start and end, into sorted packed records. It absorbs the records
-- within `layout.max_gap`, and `on_merge(record, absorbed)` is called for each.
local function insert_record(packed, layout, record, on_merge)
  packed = packed and #packed % layout.size == 0 and packed or ''
  local first, high = 0, #packed / layout.size
  while first < high do
    local middle = math.floor((first + high) / 2)
    local _, stop = struct.unpack(layout.format, packed, middle * layout.size + 1)
    if stop + layout.max_gap < record[1] then
      first = middle + 1
    else
      high = middle
    end
  end
  local offset = first * layout.size + 1
  while offset <= #packed do
    local absorbed = { struct.unpack(layout.format, packed, offset) }
    if absorbed[1] > record[2] + layout.max_gap then
      break
    end
    on_merge(record, absorbed)
    record[1], record[2] = math.min(record[1], absorbed[1]), math.max(record[2], absorbed[2])
    offset = offset + layout.size
  end
  local inserted = struct.pack(layout.format, unpack(record))
  return string.sub(packed, 1, first * layout.size) .. inserted .. string.sub(packed, offset)
end

-- Adds the entry's time to the coverage. Returns the part that was covered, unless it is as predicted.
local function claim_time()
  local edges, predicted_count, is_predicted = {}, 0, true
  for _, claim in ipairs(args.claims) do
    local _, key = get_day_keys(claim.day)
    local start, stop = unpack(claim.interval)
    local function add_overlap(_, absorbed)
      if absorbed[1] < stop and start < absorbed[2] then
        edges[#edges + 1] = claim.origin + math.max(start, absorbed[1])
        edges[#edges + 1] = claim.origin + math.min(stop, absorbed[2])
      end
    end
    local packed = get_field(key, claim.field, args.summary_ttl_ms)
    set_field(key, claim.field, insert_record(packed, COVERAGE, claim.interval, add_overlap))
    for _, edge in ipairs(claim.covered) do
      predicted_count = predicted_count + 1
      is_predicted = is_predicted and edge == edges[predicted_count]
    end
  end
  return (not is_predicted or predicted_count ~= #edges) and edges
end

-- Integers below 2^53 add exactly, so the result does not depend on the order of arrival.
local function add_sums(total, increment)
  for name, value in pairs(increment) do
    local previous = total[name]
    if previous == nil then
      total[name] = value
    elseif type(value) == 'table' then
      add_sums(previous, value)
    elseif name == 'peak' or name == 'max' then
      total[name] = math.max(previous, value)
    else
      total[name] = previous + value
    end
  end
  return total
end

local function add_to_packed_sums(packed, increment)
  return add_sums(cmsgpack.unpack(packed), increment)
end

local function get_total_sums(key, field, increment)
  local is_valid, total = pcall(add_to_packed_sums, get_field(key, field, args.summary_ttl_ms), increment)
  return is_valid and total or increment
end

local function count_packed_ms(packed)
  local sums = cmsgpack.unpack(packed)
  return (sums.sound and sums.sound[1] or 0) + (sums.silent or 0)
end

-- Returns the hour's counted milliseconds and its UTC offset, which the first entry fixes. An hour that
-- schema version 1 started has sums, but no header and no offset.
local function read_header(hour, summaries_key, distributions_key)
  local header = get_field(distributions_key, hour.header_field, args.summary_ttl_ms)
  local counted_ms, offset = string.match(header or '', '^(%d+) (.*)$')
  if counted_ms then
    return tonumber(counted_ms), tonumber(offset)
  end
  counted_ms, offset = 0, hour.offset
  ensure_key_type(summaries_key, 'hash')
  for _, field in ipairs(redis.call('HKEYS', summaries_key)) do
    if string.match(field, '^(-?%d+):[^:]*$') == hour.start then
      local is_valid, duration_ms = pcall(count_packed_ms, redis.call('HGET', summaries_key, field))
      counted_ms, offset = counted_ms + (is_valid and duration_ms or 0), nil
    end
  end
  return counted_ms, offset
end

local function merge_fragments(fragment, absorbed)
  fragment[3], fragment[4] = fragment[3] + absorbed[3], fragment[4] + absorbed[4]
  fragment[5], fragment[6] = math.max(fragment[5], absorbed[5]), math.max(fragment[6], absorbed[6])
  fragment[7] = bit.bor(fragment[7], absorbed[7])
end

local function add_to_hour(hour)
  local summaries_key, distributions_key, events_key = get_day_keys(hour.day)
  local counted_ms, offset = read_header(hour, summaries_key, distributions_key)
  -- Only audio that is not in the coverage can overfill an hour: version 1's, or that with no known minute.
  if counted_ms + hour.counted_ms > HOUR_MS then
    return
  end
  set_field(distributions_key, hour.header_field, (counted_ms + hour.counted_ms) .. ' ' .. (offset or ''))
  local sums = get_total_sums(summaries_key, hour.field, hour.sums)
  sums.offset = offset
  set_field(summaries_key, hour.field, cmsgpack.pack(sums))
  if next(hour.distributions) then
    local distributions = get_total_sums(distributions_key, hour.field, hour.distributions)
    set_field(distributions_key, hour.field, cmsgpack.pack(distributions))
  end
  for _, fragment in ipairs(hour.fragments) do
    local field, record = unpack(fragment)
    local packed = get_field(events_key, field, args.event_ttl_ms)
    set_field(events_key, field, insert_record(packed, FRAGMENT, record, merge_fragments))
  end
end

-- Folds the older half of the sequence ranges into daily totals. Returns the fields to delete.
local function fold_sequence_ranges()
  local state, ranges, folded_fields = redis.call('HGETALL', state_key), {}, {}
  for i = 1, #state, 2 do
    local min_seq, min_at, max_seq, max_at, count = string.match(state[i + 1], SEQUENCE_RANGE_PATTERN)
    local day = string.match(state[i], '^seq:(%d+):')
    if day and count then
      local has_reset = string.sub(state[i], -1) == ':' and min_at - max_at > 1000
      local missing = has_reset and 0 or math.max(0, max_seq - min_seq + 1 - count)
      ranges[#ranges + 1] = { field = state[i], day = day, time = tonumber(max_at), missing, count }
    end
  end
  table.sort(ranges, function(a, b) return a.time < b.time end)
  for i = 1, #ranges >= MAX_SEQUENCE_RANGES and #ranges / 2 or 0 do
    local range = ranges[i]
    local field = 'seq:' .. range.day .. ':total'
    local missing, count = string.match(get_field(state_key, field) or '', '^(%d+) (%d+)$')
    set_field(state_key, field, string.format('%.0f %.0f', (missing or 0) + range[1], (count or 0) + range[2]))
    folded_fields[i] = range.field
  end
  return folded_fields
end

-- A sequence range covers one day of one counter: lowest and highest seq, their times, and a segment count.
-- Returns the state fields to delete.
local function count_sequence(sequence)
  local first, last, recorded_at = sequence.seq, sequence.seq + sequence.count - 1, args.recorded_at
  local stored = get_field(state_key, sequence.field)
  local min_seq, min_at, max_seq, max_at, count = string.match(stored or '', SEQUENCE_RANGE_PATTERN)
  min_seq, min_at = tonumber(min_seq or first), tonumber(min_at or recorded_at)
  max_seq, max_at = tonumber(max_seq or last), tonumber(max_at or recorded_at)
  if first < min_seq or (first == min_seq and recorded_at > min_at) then
    min_seq, min_at = first, recorded_at
  end
  if last > max_seq or (last == max_seq and recorded_at < max_at) then
    max_seq, max_at = last, recorded_at
  end
  count = (count or 0) + sequence.count
  set_field(state_key, sequence.field, string.format('%.0f %.0f %.0f %.0f %.0f', min_seq, min_at, max_seq, max_at, count))
  return not stored and redis.call('HLEN', state_key) >= MAX_SEQUENCE_RANGES and fold_sequence_ranges() or {}
end

-- Returns whether the entry is the sensor's latest. A much older one that is received last shows that the
-- clock stepped back, unless its seq or its age fits a backlog and current segments still arrive.
local function update_clock_state()
  local latest_times = redis.call('HMGET', latest_key, 'recorded_at', 'received_at')
  local step_ms = args.recorded_at - (tonumber(latest_times[1]) or -math.huge)
  local elapsed_ms, sequence = args.marker.received_at - (tonumber(latest_times[2]) or 0), args.sequence
  if step_ms > 0 or (step_ms == 0 and elapsed_ms >= 0) then
    set_field(state_key, 'zone', args.timezone)
    set_field(state_key, 'latest_seq', sequence and sequence.boot .. ' ' .. format_integer(sequence.seq) or '')
    set_field(state_key, 'stepped_back', '')
    return true
  end
  if step_ms < -args.quiet_ms and elapsed_ms >= 0 and not args.is_imported then
    local boot, seq = string.match(get_field(state_key, 'latest_seq') or '', '^(%x*) (%d+)$')
    local is_backlog = -step_ms <= args.max_backlog_ms
    if sequence and boot == sequence.boot then
      is_backlog = sequence.seq < tonumber(seq)
    end
    if not is_backlog or elapsed_ms > args.quiet_ms then
      set_field(state_key, 'stepped_back', cjson.encode(args.fields))
    end
  end
  return false
end

local covered_edges = claim_time()
if covered_edges then
  return { 2, renamed_keys, covered_edges }
elseif args.is_imported and args.is_covered then
  return { 0, renamed_keys }
end
ensure_key_type(entries_key, 'stream')
ensure_key_type(details_key, 'stream')
ensure_key_type(latest_key, 'hash')
ensure_key_type(state_key, 'hash')
ensure_key_type(index_key, 'hash')
ensure_key_type(days_key, 'zset')
ttls[entries_key], ttls[details_key], ttls[index_key] = args.entry_ttl_ms, args.entry_ttl_ms, args.entry_ttl_ms
ttls[latest_key], ttls[state_key], ttls[days_key] = args.sensor_ttl_ms, args.sensor_ttl_ms, args.summary_ttl_ms
for _, hour in ipairs(args.hours) do
  add_to_hour(hour)
end
local folded_fields = args.sequence and count_sequence(args.sequence) or {}
local is_latest = update_clock_state()
if args.is_extended then
  set_field(state_key, 'extended', '1')
end

local min_id = format_integer(math.max(0, now_ms - args.entry_ttl_ms))
local stream_id = redis.call('XADD', entries_key, 'MINID', min_id, '*', unpack(args.fields))
-- pcall, because the id is refused if the entry stream was deleted and the server's clock stepped back.
redis.pcall('XADD', details_key, 'MINID', min_id, stream_id, 'timezone', args.timezone, 'details', args.details)
local recorded_hour = format_integer(math.floor(args.recorded_at / HOUR_MS))
local written_hour = format_integer(math.floor(string.match(stream_id, '%d+') / HOUR_MS))
local index_field = recorded_hour .. ':' .. written_hour
local first_id = string.match(get_field(index_key, index_field) or '', '^%d+%-%d+') or stream_id
set_field(index_key, index_field, first_id .. ' ' .. stream_id)
for key, values in pairs(updates) do
  local arguments = {}
  for field, value in pairs(values) do
    arguments[#arguments + 1] = field
    arguments[#arguments + 1] = value
  end
  redis.call('HSET', key, unpack(arguments))
end
if #folded_fields > 0 then
  redis.call('HDEL', state_key, unpack(folded_fields))
end
for _, day in ipairs(args.days) do
  redis.call('ZADD', days_key, format_integer(now_ms), day)
end
if is_latest then
  redis.call('DEL', latest_key) -- The previous entry's model may have had other tags.
  redis.call('HSET', latest_key, unpack(args.fields))
end
for key, ttl_ms in pairs(ttls) do
  redis.call('PEXPIRE', key, ttl_ms)
end
store_marker()
-- pcall, so that a user without permission to publish loses only the live channel.
redis.pcall('PUBLISH', args.channel, args.json)
return { 1, renamed_keys }
