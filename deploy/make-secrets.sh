#!/bin/sh
# Generates ./secrets: a certificate authority, the broker's certificate, and passwords for the
# daemon and for each SENSOR_ID. Rerun it to add sensors: existing secrets are kept.
set -eu

if [ $# -eq 0 ]; then
    echo "usage: $0 BROKER_HOST_OR_IP [SENSOR_ID...]" >&2
    exit 2
fi
host=$1
shift
case $host in
    '' | *[!A-Za-z0-9.:-]*) echo "$host is not a host name or an address" >&2; exit 2 ;;
    *:*) name=IP:$host ;;
    *[!0-9.]*) name=DNS:$host ;;
    *) name=IP:$host ;;
esac
for sensor; do
    case $sensor in
        '' | sensord | *[:/+#[:space:]]*)
            echo "'$sensor' cannot be a sensor's user name: avoid : / + # spaces and 'sensord'" >&2
            exit 2 ;;
    esac
done

# The directory is mode 0700. Its files are world-readable, so that the containers' users can read them.
mkdir -p secrets
chmod 0700 secrets
cd secrets
umask 022

create_certificate() {
    file=$1
    shift
    openssl ecparam -genkey -noout -name prime256v1 >"$file.key"
    openssl req -x509 -key "$file.key" -out "$file.crt" -days 3650 "$@"
}
[ -s ca.crt ] || create_certificate ca -subj "/CN=sensord CA" -addext keyUsage=critical,keyCertSign
if [ "$(cat server.name 2>/dev/null)" != "$name" ]; then
    create_certificate server -subj "/CN=sensord broker" -CA ca.crt -CAkey ca.key \
        -addext basicConstraints=critical,CA:FALSE -addext "subjectAltName=$name,DNS:mosquitto"
    echo "$name" >server.name
    echo "created the broker's certificate for $host"
fi

for secret in mqtt_password redis_password http_token review_token; do
    [ -s $secret ] || openssl rand -hex 24 >$secret
done
# Use a random client id: any client that knows it can take over the session, regardless of the ACL.
[ -s name ] || printf 'sensord-%s' "$(openssl rand -hex 8)" >name
echo "SENSORD_NAME=$(cat name)" >name.env
echo "requirepass $(cat redis_password)" >redis_auth.conf
[ -s passwords ] || echo "sensord:$(cat mqtt_password)" >passwords
for sensor; do
    if ! cut -d: -f1 passwords | grep -qxF -- "$sensor"; then
        printf '%s:%s\n' "$sensor" "$(openssl rand -hex 24)" >>passwords
        echo "added sensor $sensor: its password is in secrets/passwords"
    fi
done
