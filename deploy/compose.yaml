# A broker, Redis, the daemon, archiving and retraining on one host.
# First set the time zone in sensord/sensord.toml, and run ./make-secrets.sh.
name: sensord

x-service: &service
  restart: unless-stopped
  stop_grace_period: 45s
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # Rotates logs, unlike the default driver.

x-job: &job
  <<: *service
  depends_on: [sensord]
  init: true
  healthcheck: {disable: true}
  read_only: true
  cap_drop: [ALL]
  tmpfs: [/tmp]

services:
  mosquitto:
    <<: *service
    image: eclipse-mosquitto:2.0
    # Mosquitto requires these files to be private to its user, and the passwords to be hashed.
    command:
      - /bin/sh
      - -ec
      - |
        cd /mosquitto/secrets
        rm -f ./*
        install -m 0600 /run/secrets/* .
        mosquitto_passwd -U passwords
        chown -R mosquitto:mosquitto .
        exec mosquitto -c /mosquitto/config/mosquitto.conf
    ports: ["8883:8883"]
    tmpfs: [/mosquitto/secrets]
    volumes:
      - ./mosquitto/mosquitto.conf:/mosquitto/config/mosquitto.conf:ro
      - ./mosquitto/sensord.conf:/mosquitto/config/conf.d/sensord.conf:ro
      - ./mosquitto/acl:/mosquitto/config/acl:ro
      - mosquitto:/mosquitto/data
    secrets: [server.crt, server.key, passwords]

  redis:
    <<: *service
    image: redis:7.2
    command: [redis-server, /etc/redis/redis.conf, --include, /run/secrets/redis_auth.conf]
    ports: ["127.0.0.1:6379:6379"]
    volumes:
      - ./redis/redis.conf:/etc/redis/redis.conf:ro
      - redis:/data
    secrets: [redis_auth.conf]

  sensord:
    <<: *service
    image: sensord:cpu
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    depends_on: [mosquitto, redis]
    env_file: secrets/name.env
    environment:
      SENSORD_CONFIG: /etc/sensord/sensord.toml
      SENSORD_MQTT_URL: mqtts://mosquitto:8883
      SENSORD_MQTT_USERNAME: sensord
      SENSORD_MQTT_PASSWORD_FILE: /run/secrets/mqtt_password
      SENSORD_MQTT_CA_FILE: /run/secrets/ca.crt
      SENSORD_REDIS_URL: redis://redis:6379/0
      SENSORD_REDIS_PASSWORD_FILE: /run/secrets/redis_password
      SENSORD_HTTP_TOKEN_FILE: /run/secrets/http_token
      SENSORD_REVIEW_TOKEN_FILE: /run/secrets/review_token
    ports: ["127.0.0.1:8080:8080"]
    read_only: true
    cap_drop: [ALL]
    tmpfs: [/tmp]
    volumes:
      # Mount the directory: editors replace the file's inode, which a file bind mount would not follow.
      - ./sensord:/etc/sensord:ro
      - sensord:/var/lib/sensord
    secrets: [ca.crt, mqtt_password, redis_password, http_token, review_token]

  # Writes each finished day's entries before they expire, and keeps the files for 400 days.
  archive:
    <<: *job
    image: sensord:archive
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}
    entrypoint:
      - /bin/sh
      - -c
      - |
        while :; do
          sensord export --archive /var/lib/sensord-archive
          find /var/lib/sensord-archive -name 'entries-*' -mtime +400 -delete
          sleep 3600
        done
    environment:
      SENSORD_CONFIG: /etc/sensord/sensord.toml
      SENSORD_REDIS_URL: redis://redis:6379/0
      SENSORD_REDIS_PASSWORD_FILE: /run/secrets/redis_password
    volumes:
      - ./sensord:/etc/sensord:ro
      - archive:/var/lib/sensord-archive
    secrets: [redis_password]

  # Retrains daily if there are new labels. The daemon hot reloads a promoted model.
  retrain:
    <<: *job
    image: sensord:trainer
    build: {context: .., dockerfile: deploy/Dockerfile, target: trainer}
    entrypoint:
      - /bin/sh
      - -c
      - |
        while :; do
          timeout 12h trainer retrain
          sleep 86400
        done
    environment:
      SENSORD_CONFIG: /etc/sensord/sensord.toml
    network_mode: none
    cpu_shares: 2 # The daemon has priority for CPU and memory.
    oom_score_adj: 500
    volumes:
      - ./sensord:/etc/sensord:ro
      - sensord:/var/lib/sensord

volumes: {mosquitto: {}, redis: {}, sensord: {}, archive: {}}

secrets:
  ca.crt: {file: secrets/ca.crt}
  server.crt: {file: secrets/server.crt}
  server.key: {file: secrets/server.key}
  passwords: {file: secrets/passwords}
  mqtt_password: {file: secrets/mqtt_password}
  redis_auth.conf: {file: secrets/redis_auth.conf}
  redis_password: {file: secrets/redis_password}
  http_token: {file: secrets/http_token}
  review_token: {file: secrets/review_token}
