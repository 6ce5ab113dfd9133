-- Replaces the site's retention periods. Deleting first lets this succeed when Redis is out of memory.

redis.call('DEL', KEYS[1])
redis.call('HSET', KEYS[1], unpack(args))
