{{- $service := .Values.service | default dict }}
{{- $type := include "batchfit.serviceType" . }}
{{- $port := include "batchfit.port" . }}
{{- $sni := include "batchfit.sni" . }}
{{- $shared := include "batchfit.shared" . -}}
# Clients bootstrap here. With SNI or a shared journal this Service also stands for every broker, so any replica that is ready
# serves any connection. Otherwise the replica that responds names itself as every broker, so that a client's retries meet
# its ledger, and the affinity leads a client that bootstraps again to the same one.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "batchfit.labels" . | nindent 4 }}
  {{- with $service.annotations }}
  annotations:
    {{- range $key, $value := . }}
    {{- /* Annotations are strings, but YAML and --set make true a boolean and 60 a number. */}}
    {{ quote $key }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
    {{- end }}
  {{- end }}
spec:
  {{- if ne $type "ClusterIP" }}
  type: {{ $type }}
  {{- end }}
  {{- with $service.loadBalancerClass }}
  loadBalancerClass: {{ quote . }}
  {{- end }}
  {{- with $service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  {{- with include "batchfit.trafficPolicy" . }}
  externalTrafficPolicy: {{ . }}
  {{- end }}
  selector: {{- include "batchfit.labels" . | nindent 4 }}
  sessionAffinity: {{ if or $sni $shared }}None{{ else }}ClientIP{{ end }}
  ports:
    - {name: kafka, port: {{ $port }}, targetPort: kafka{{ if eq $type "NodePort" }}, nodePort: {{ $port }}{{ end }}}
    {{- if and $shared (not $sni) }}
    {{- range until (get .Values.settings "broker-ports" | default 97 | int) }}
    - {name: broker-{{ . }}, port: {{ add $port 1 . }}{{ if ne $port "19092" }}, targetPort: {{ add 19093 . }}{{ end }}}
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
