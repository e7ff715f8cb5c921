{{- define "batchfit.labels" -}}
app.kubernetes.io/name: batchfit
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "batchfit.state" -}}
{{- $settings := .Values.settings -}}
{{- if hasKey $settings "state" -}}
{{- if not (regexMatch "^(?i:kafka://.+|none)$|^/state(/|$)" (toString $settings.state)) -}}
{{- fail "settings.state must be kafka://TOPIC, none, or /state, the one folder that can be written" -}}
{{- end -}}
{{ $settings.state }}
{{- else if and (get $settings "sasl-mechanism") (not (get $settings "service-sasl-mechanism")) -}}
/state
{{- else -}}
kafka://batchfit-state
{{- end -}}
{{- end }}

{{- /* Not empty if the replicas share their journal. */ -}}
{{- define "batchfit.shared" -}}
{{- if hasPrefix "kafka://" (include "batchfit.state" . | lower) }}true{{ end -}}
{{- end }}
