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

{{- /* Not empty if all brokers are on one TLS port. */ -}}
{{- define "batchfit.sni" -}}
{{- get .Values.settings "sni-host" | default "" | toString | trim -}}
{{- end }}

{{- /* Takes a value's name, the value and its choices. Returns the choice that the value is, in any letter case. */ -}}
{{- define "batchfit.oneOf" -}}
{{- $found := "" -}}
{{- range .choices }}{{ if eq (lower .) (toString $.value | lower) }}{{ $found = . }}{{ end }}{{ end -}}
{{- if not $found }}{{ fail (printf "%s is %v, but must be one of %s" .name .value (join ", " .choices)) }}{{ end -}}
{{- $found -}}
{{- end }}

{{- /* .Values.service is missing after "helm upgrade --reuse-values" from a chart that had none. */ -}}
{{- define "batchfit.serviceType" -}}
{{- include "batchfit.oneOf" (dict "name" "service.type" "value" ((.Values.service).type | default "ClusterIP") "choices" (list "ClusterIP" "LoadBalancer" "NodePort")) -}}
{{- end }}

{{- define "batchfit.trafficPolicy" -}}
{{- with (.Values.service).externalTrafficPolicy -}}
{{- include "batchfit.oneOf" (dict "name" "service.externalTrafficPolicy" "value" . "choices" (list "Cluster" "Local")) -}}
{{- end -}}
{{- end }}

{{- define "batchfit.port" -}}
{{- $port := (.Values.service).port -}}
{{- if kindIs "invalid" $port }}{{ $port = 19092 }}{{ end -}}
{{- if or (not (regexMatch "^[1-9][0-9]{0,4}$" (toString $port))) (gt (int $port) 65535) -}}
{{- fail (printf "service.port is %v, but must be a number from 1 to 65535" $port) -}}
{{- end -}}
{{- $port -}}
{{- end }}

{{- /* Takes the root context and a flag's name. Returns where the values set that flag, or nothing. */ -}}
{{- define "batchfit.source" -}}
{{- $values := (first .).Values -}}
{{- $flag := last . -}}
{{- $source := "" -}}
{{- if get $values.settings $flag }}{{ $source = printf "settings.%s" $flag }}{{ end -}}
{{- range $values.env -}}
{{- if eq (toString .name) (printf "BATCHFIT_%s" ($flag | upper | replace "-" "_")) }}{{ $source = printf "%s in env" .name }}{{ end -}}
{{- end -}}
{{- $source -}}
{{- end }}

{{- /* Lists the settings and variables that have no effect, because the chart passes the same flag. */ -}}
{{- define "batchfit.overridden" -}}
{{- $found := list -}}
{{- range list "listen" "admin" "advertise-host" "state" -}}
{{- $source := include "batchfit.source" (list $ .) -}}
{{- if and $source (ne $source "settings.state") }}{{ $found = append $found $source }}{{ end -}}
{{- end -}}
{{- join ", " $found -}}
{{- end }}
