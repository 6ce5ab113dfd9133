-- Runs one idempotent command on a key that all sensors share. Returns {0, the renamed keys}.

ensure_key_type(KEYS[1], args.key_type)
redis.call(args.command, KEYS[1], unpack(args.arguments))
return { 0, renamed_keys }
