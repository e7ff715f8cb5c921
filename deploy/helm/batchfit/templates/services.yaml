# Clients bootstrap here. The replica that responds names itself as every broker, so a client stays with it, and its
# retries meet that replica's ledger. The affinity leads a client that bootstraps again to the same one.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "batchfit.labels" . | nindent 4 }}
spec:
  selector: {{- include "batchfit.labels" . | nindent 4 }}
  sessionAffinity: ClientIP
  ports:
    - {name: kafka, port: 19092, targetPort: kafka}
---
# This gives each replica a name that outlasts a restart, and that resolves while it is draining.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-replicas
  labels: {{- include "batchfit.labels" . | nindent 4 }}
spec:
  selector: {{- include "batchfit.labels" . | nindent 4 }}
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - {name: admin, port: 19090, targetPort: admin}
