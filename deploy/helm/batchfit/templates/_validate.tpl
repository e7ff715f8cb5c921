{{- /* Fails for values that Kubernetes would accept, but that could not serve clients. */ -}}
{{- define "batchfit.validate" -}}
{{- $settings := .Values.settings -}}
{{- $service := .Values.service | default dict -}}
{{- $type := include "batchfit.serviceType" . -}}
{{- $sni := include "batchfit.sni" . -}}

{{- if not $settings.brokers -}}
  {{- fail "set settings.brokers, as in --set 'settings.brokers={kafka:9092}'" -}}
{{- end -}}
{{- with include "batchfit.source" (list . "transparent") -}}
  {{- if or (ne . "settings.transparent") (not (regexMatch "^(?i:false|no|off|n|0)$" (toString $settings.transparent))) -}}
    {{- fail (printf "remove %s: a transparent proxy runs in the application's own pod, as in deploy/kubernetes/transparent.yaml" .) -}}
  {{- end -}}
{{- end -}}
{{- with include "batchfit.source" (list . "advertise-port") -}}
  {{- fail (printf "remove %s, and set service.port: the chart advertises the port that the Service publishes" .) -}}
{{- end -}}
{{- if hasSuffix " in env" (include "batchfit.source" (list . "sni-host")) -}}
  {{- fail "remove BATCHFIT_SNI_HOST from env, and set settings.sni-host: the Service and the arguments depend on it" -}}
{{- end -}}

{{- $known := list "type" "port" "annotations" "loadBalancerSourceRanges" "loadBalancerClass" "externalTrafficPolicy" -}}
{{- range $key, $_ := $service -}}
  {{- if not (has $key $known) -}}
    {{- fail (printf "service.%s is unknown; the keys are %s" $key (join ", " $known)) -}}
  {{- end -}}
{{- end -}}
{{- range list "loadBalancerSourceRanges" "loadBalancerClass" -}}
  {{- if and (get $service .) (ne $type "LoadBalancer") -}}
    {{- fail (printf "service.%s needs service.type LoadBalancer" .) -}}
  {{- end -}}
{{- end -}}
{{- if and $service.externalTrafficPolicy (eq $type "ClusterIP") -}}
  {{- fail "service.externalTrafficPolicy needs service.type LoadBalancer or NodePort" -}}
{{- end -}}
{{- if and (ne $type "ClusterIP") (not $sni) -}}
  {{- fail (printf "service.type %s needs settings.sni-host: without it, the brokers are advertised under names that resolve only inside the cluster" $type) -}}
{{- end -}}
{{- if and (eq $type "NodePort") (eq (include "batchfit.port" .) "19092") -}}
  {{- fail "service.type NodePort needs a service.port in the cluster's node port range, usually 30000-32767: clients are told to dial it on the nodes" -}}
{{- end -}}

{{- if $sni -}}
  {{- if not (contains "{id}" (lower $sni)) -}}
    {{- fail "settings.sni-host needs {id} where a broker's id goes, as in b{id}.kafka.example.com" -}}
  {{- end -}}
  {{- range list "tls-cert" "tls-key" -}}
    {{- if not (include "batchfit.source" (list $ .)) -}}
      {{- fail (printf "settings.sni-host needs settings.%s: the brokers are told apart by the TLS server name" .) -}}
    {{- end -}}
    {{- if and (hasPrefix "/secrets/" (get $settings . | toString)) (not $.Values.secretName) -}}
      {{- fail (printf "settings.%s is under /secrets, where nothing is mounted: set secretName" .) -}}
    {{- end -}}
  {{- end -}}
  {{- if and (gt (int .Values.replicas) 1) (not (include "batchfit.shared" .)) -}}
    {{- fail (printf "settings.sni-host with %v replicas needs a shared journal, but the state is %s: a client's retry could reach a replica that does not know what was already written. Set settings.state=kafka://TOPIC (on a cluster with SASL, also settings.service-sasl-mechanism), or replicas=1" .Values.replicas (include "batchfit.state" .)) -}}
  {{- end -}}
  {{- /* Without SNI these are only a warning in NOTES.txt, as releases with such values are installed and work. */ -}}
  {{- with include "batchfit.overridden" . -}}
    {{- fail (printf "remove %s: the chart sets listen and admin, takes the state from settings.state, and advertises settings.sni-host" .) -}}
  {{- end -}}
{{- end -}}
{{- end }}
