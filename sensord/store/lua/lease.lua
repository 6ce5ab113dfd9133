-- Acquires or renews a lease, or releases it if args.ttl_ms is 0.
-- Returns Redis's time in Unix milliseconds, or 0 if the lease has another holder.

local lease_key = KEYS[1]
ensure_key_type(lease_key, 'string')
if (redis.call('GET', lease_key) or args.holder) ~= args.holder then
  return 0
end
if args.ttl_ms > 0 then
  redis.call('SET', lease_key, args.holder, 'PX', args.ttl_ms)
else
  redis.call('DEL', lease_key)
end
return now_ms
