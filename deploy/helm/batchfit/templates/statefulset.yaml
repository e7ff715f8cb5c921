apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "batchfit.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ .Release.Name }}-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "batchfit.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "batchfit.labels" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "19090"
        # Changing a setting that cannot be reloaded restarts the replicas.
        checksum/settings: {{ omit .Values.settings "mode" "limit" "compress" "rules" | toJson | sha256sum | quote }}
    spec:
      terminationGracePeriodSeconds: 40
      # Kubernetes would describe a Service named batchfit in BATCHFIT_ variables.
      enableServiceLinks: false
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ . }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "batchfit.labels" . | nindent 14 }}
      containers:
        - name: batchfit
          image: {{ .Values.image | quote }}
          args:
            - serve
            - --config=/settings/batchfit.yaml
            - --listen=0.0.0.0:19092
            - --admin=0.0.0.0:19090
            - {{ printf "--state=%s" (include "batchfit.state" .) | quote }}
            {{- if include "batchfit.sni" . }}
            - --advertise-port={{ include "batchfit.port" . }}
            {{- else if include "batchfit.shared" . }}
            - --advertise-host={{ .Release.Name }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
            {{- if ne (include "batchfit.port" .) "19092" }}
            - --advertise-port={{ include "batchfit.port" . }}
            {{- end }}
            {{- else }}
            - --advertise-host=$(POD).{{ .Release.Name }}-replicas.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
            {{- end }}
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: kafka, containerPort: 19092}
            - {name: admin, containerPort: 19090}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: settings, mountPath: /settings, readOnly: true}
            - {name: state, mountPath: /state}
            {{- if .Values.secretName }}
            - {name: secrets, mountPath: /secrets, readOnly: true}
            {{- end }}
      volumes:
        - name: settings
          configMap: {name: {{ .Release.Name }}}
        - name: state
          emptyDir: {}
        {{- with .Values.secretName }}
        - name: secrets
          secret: {secretName: {{ . }}}
        {{- end }}
