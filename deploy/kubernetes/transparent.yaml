# batchfit as a transparent native sidecar (Kubernetes 1.29 or later): the application keeps its own bootstrap address.
# The init container needs NET_ADMIN, which only the Pod Security level "privileged" allows.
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
        # Writes one nftables table in the pod's network namespace, and exits.
        - name: batchfit-redirect
          image: batchfit:latest # built from the Dockerfile, in your registry
          # --ports must hold the bootstrap port and every port that a broker advertises.
          args: [redirect, --ports=9092, --to=19092, --skip-uid=65532]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 64Mi}
          securityContext:
            # An added capability is effective only for root. This root has no other.
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_ADMIN]}
            seccompProfile: {type: RuntimeDefault}
        - name: batchfit
          image: batchfit:latest
          restartPolicy: Always
          args: [serve, --transparent]
          env:
            - {name: BATCHFIT_BROKERS, value: "kafka:9092"}
            - {name: BATCHFIT_ADMIN, value: "0.0.0.0:19090"} # for the probes; Kafka's port stays on loopback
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
            runAsUser: 65532 # the --skip-uid above, so that the proxy's own connections reach the brokers
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: batchfit-state, mountPath: /state}
      containers:
        # This must not run as user 65532, or its connections bypass the proxy. Distroless "nonroot" images do: give such
        # a container another runAsUser, or change both numbers above.
        - name: producer
          image: producer:latest
          env:
            - {name: KAFKA_BOOTSTRAP_SERVERS, value: "kafka:9092"}
      volumes:
        # The journal. It outlasts a restart of the sidecar, and the producers that it knows of end with the pod.
        - name: batchfit-state
          emptyDir: {}
