# Clients bootstrap here. With a shared journal this Service also stands for every broker, so any replica that is ready
# serves any connection. Otherwise the replica that responds names itself as every broker, so that a client's retries meet
# its ledger, and the affinity leads a client that bootstraps again to the same one.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "batchfit.labels" . | nindent 4 }}
spec:
  selector: {{- include "batchfit.labels" . | nindent 4 }}
  sessionAffinity: {{ if include "batchfit.shared" . }}None{{ else }}ClientIP{{ end }}
  ports:
    - {name: kafka, port: 19092, targetPort: kafka}
    {{- if include "batchfit.shared" . }}
    {{- range until (get .Values.settings "broker-ports" | default 97 | int) }}
    - {name: broker-{{ . }}, port: {{ add 19093 . }}}
    {{- end }}
    {{- end }}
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
