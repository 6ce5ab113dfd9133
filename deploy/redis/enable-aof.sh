#!/bin/sh
# Turns on the append-only file (AOF) of a running Redis or Valkey, and keeps its data.
# The arguments are passed to redis-cli, and REDISCLI_AUTH gives the password.
#
# A server that restarts with `appendonly yes` loads only its AOF. If it has none yet, it starts empty.
set -eu

cli=$(command -v redis-cli || command -v valkey-cli) || { echo "redis-cli is not installed" >&2; exit 1; }

reply=$("$cli" "$@" CONFIG SET appendonly yes)
[ "$reply" = OK ] || { echo "CONFIG SET appendonly failed: $reply" >&2; exit 1; }

while info=$("$cli" "$@" INFO persistence) && echo "$info" | grep -Eq '^aof_rewrite_(in_progress|scheduled):1'; do
    echo "$info" | grep -q '^aof_last_bgrewrite_status:err' && break
    sleep 0.2
done
if [ "$(echo "$info" | grep -Ec '^(aof_enabled:1|aof_last_bgrewrite_status:ok)')" != 2 ]; then
    echo "The AOF was not written. Read the server's log, and do not restart the server." >&2
    exit 1
fi

if [ "$("$cli" "$@" CONFIG REWRITE)" = OK ]; then
    echo "The AOF is on, and saved in the server's configuration file."
else
    echo "The AOF is on. Now add 'appendonly yes' to the server's configuration, which it cannot write itself."
fi
