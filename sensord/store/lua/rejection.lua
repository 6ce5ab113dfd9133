-- Appends one rejection unless it is a duplicate. Returns {1 if new or 0, the renamed keys}.

local rejections_key, markers_key = unpack(KEYS)

local store_marker = prepare_marker(markers_key, args.marker)
if not store_marker then
  return { 0, renamed_keys }
end
ensure_key_type(rejections_key, 'stream')
redis.call('XADD', rejections_key, 'MAXLEN', args.max_length, '*', unpack(args.fields))
store_marker()
return { 1, renamed_keys }
