-- Stores the schema version, after checking that no ACL rule can abort a later script between two writes.

for _, command in ipairs(args.commands) do
  local command_line = { command[1], KEYS[1], unpack(command, 2) }
  if redis.acl_check_cmd and not redis.acl_check_cmd(unpack(command_line)) then
    return redis.error_reply('NOPERM this user may not run ' .. command[1] .. ', which sensord requires')
  end
end
if (tonumber(redis.call('GET', KEYS[1])) or 0) <= tonumber(args.version) then
  redis.call('SET', KEYS[1], args.version)
end
