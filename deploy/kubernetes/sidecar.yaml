# batchfit as a native sidecar (Kubernetes 1.29 or later): it starts before the application and stops after it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: producer
spec:
  selector:
    matchLabels: {app: producer}
  template:
    metadata:
      labels: {app: producer}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "19090"
    spec:
      # The application's own time to flush, then up to 20 s of grace and 10 s to finish.
      terminationGracePeriodSeconds: 60
      initContainers:
        - name: batchfit
          image: batchfit:latest # built from the Dockerfile, in your registry
          restartPolicy: Always
          args: [serve]
          env:
            - {name: BATCHFIT_BROKERS, value: "kafka:9092"}
            - {name: BATCHFIT_ADMIN, value: "0.0.0.0:19090"} # for the probes; Kafka's ports stay on loopback
            - {name: BATCHFIT_STATE, value: /state}
            - {name: BATCHFIT_MEMORY, value: 128MiB}
            - {name: BATCHFIT_MAX_CLIENT_REQUEST, value: 32MiB}
            - {name: BATCHFIT_MAX_DECOMPRESSED, value: 64MiB}
            - {name: GOMEMLIMIT, value: 320MiB}
          ports:
            - {name: admin, containerPort: 19090}
          # Not /readyz: the application should start even while the cluster is down.
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
          # This makes the whole pod unready while no broker responds. Drop it if the application serves without Kafka.
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
            limits: {memory: 384Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: batchfit-state, mountPath: /state}
      containers:
        - name: producer
          image: producer:latest
          env:
            - {name: KAFKA_BOOTSTRAP_SERVERS, value: "127.0.0.1:19092"}
      volumes:
        # The journal. It outlasts a restart of the sidecar, and the producers that it knows of end with the pod.
        - name: batchfit-state
          emptyDir: {}
