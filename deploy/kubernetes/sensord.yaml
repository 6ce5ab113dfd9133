# The daemon, archiving and retraining, for an existing broker and Redis.
# They need a time zone, and a Secret named sensord: see docs/guides/deploying.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sensord
data:
  sensord.toml: |
    # The daemon does not start until this is the sensors' time zone.
    # timezone = "America/New_York"
    require_timezone = true

    mqtt_url = "mqtts://mosquitto:8883"
    mqtt_username = "sensord"
    mqtt_password_file = "/run/secrets/sensord/mqtt_password"
    mqtt_ca_file = "/run/secrets/sensord/ca.crt"
    redis_url = "redis://redis:6379/0"
    redis_password_file = "/run/secrets/sensord/redis_password"
    http_token_file = "/run/secrets/sensord/http_token"
    review_token_file = "/run/secrets/sensord/review_token"
---
apiVersion: v1
kind: Service
metadata:
  name: sensord
spec:
  clusterIP: None
  publishNotReadyAddresses: true # The dashboard and the metrics stay available during a broker outage.
  selector: {app.kubernetes.io/name: sensord}
  ports: [{name: http, port: 8080}]
---
# A StatefulSet, because the daemon needs a stable client id for its MQTT session, and a volume for its outbox.
# One replica with a plain subscription: Mosquitto 2.0 forgets shared subscriptions when it restarts, and
# a group would lose messages. For more, see docs/guides/scaling-out.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sensord
spec:
  serviceName: sensord
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: sensord}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sensord}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: sensord
          image: sensord:cpu # Push the image to your registry, and set its name here.
          env:
            - {name: SENSORD_CONFIG, value: /etc/sensord/sensord.toml}
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: UNGUESSABLE
              valueFrom: {secretKeyRef: {name: sensord, key: name}}
            - {name: SENSORD_NAME, value: $(UNGUESSABLE)-$(POD)}
          ports: [{name: http, containerPort: 8080}]
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {cpu: "2", memory: 2Gi} # With the CUDA image, add nvidia.com/gpu: 1 and more memory.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sensord}
            - {name: settings, mountPath: /etc/sensord, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/sensord, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: sensord}}
        - {name: secrets, secret: {secretName: sensord, defaultMode: 0440}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sensord-archive
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi} # See docs/reference/sizing.md.
---
# Writes each finished day's entries before they expire, and keeps the files for 400 days.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: sensord-archive
spec:
  schedule: "20 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 21600
      backoffLimit: 1
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: archive
              image: sensord:cpu # Push the image to your registry, and set its name here.
              command:
                - /bin/sh
                - -ec
                - |
                  sensord export --archive /var/lib/sensord-archive
                  find /var/lib/sensord-archive -maxdepth 1 -name 'entries-*' -mtime +400 -delete
              env: [{name: SENSORD_CONFIG, value: /etc/sensord/sensord.toml}]
              resources:
                requests: {cpu: 100m, memory: 256Mi}
                limits: {memory: 1Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: data, mountPath: /var/lib/sensord-archive}
                - {name: settings, mountPath: /etc/sensord, readOnly: true}
                - {name: secrets, mountPath: /run/secrets/sensord, readOnly: true}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: sensord-archive}}
            - {name: settings, configMap: {name: sensord}}
            - {name: secrets, secret: {secretName: sensord, defaultMode: 0440}}
            - {name: tmp, emptyDir: {}}
---
# Retrains if there are new labels. The daemon hot reloads a promoted model.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: sensord-retrain
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 43200
      backoffLimit: 1
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          affinity: # The daemon's volume can be mounted on only one node.
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {statefulset.kubernetes.io/pod-name: sensord-0}
          containers:
            - name: retrain
              image: sensord:trainer # Push the image to your registry, and set its name here.
              command: [trainer, retrain]
              env: [{name: SENSORD_CONFIG, value: /etc/sensord/sensord.toml}]
              resources:
                requests: {cpu: 100m, memory: 2Gi}
                limits: {memory: 6Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: data, mountPath: /var/lib/sensord}
                - {name: settings, mountPath: /etc/sensord, readOnly: true}
                - {name: secrets, mountPath: /run/secrets/sensord, readOnly: true}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: state-sensord-0}}
            - {name: settings, configMap: {name: sensord}}
            - {name: secrets, secret: {secretName: sensord, defaultMode: 0440}}
            - {name: tmp, emptyDir: {}}
