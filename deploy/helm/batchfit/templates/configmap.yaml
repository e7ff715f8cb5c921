{{- include "batchfit.validate" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "batchfit.labels" . | nindent 4 }}
data:
  # JSON is YAML too, and keeps large numbers out of exponent form.
  batchfit.yaml: {{ toPrettyJson .Values.settings | quote }}
