{{- define "batchfit.labels" -}}
app.kubernetes.io/name: batchfit
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}
