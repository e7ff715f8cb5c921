image: batchfit:latest # built from the Dockerfile, in your registry
replicas: 2

# The settings file. The chart sets listen, admin, advertise-host and advertise-port. Rules reload without a restart.
settings:
  brokers: [] # required
  mode: split
  # By default the replicas share a journal in kafka://batchfit-state, and a client may use any of them. On a cluster with
  # SASL that needs service-sasl-mechanism and its user and secret. With state: /state or none, each client stays with one
  # replica and waits while that is down. That is also the default with sasl-mechanism (which here needs lend-to-anyone or
  # tls-client-ca) and no service account, but not where the clients' own SASL passes through.

  # For clients outside the cluster, put all brokers on one TLS port. More than one replica then needs the shared journal.
  # sni-host: "b{id}.kafka.example.com"
  # tls-cert: /secrets/tls.crt
  # tls-key: /secrets/tls.key

service:
  # ClusterIP, or with settings.sni-host also LoadBalancer or NodePort.
  type: ClusterIP
  # The port that clients dial. With NodePort it is the node port too, so it must be in the cluster's range for those.
  port: 19092
  annotations: {}
  # Only for a LoadBalancer.
  loadBalancerSourceRanges: []
  loadBalancerClass: ""
  # Cluster or Local, for a LoadBalancer or NodePort. With Local, a node does not replace the client's address with its own.
  externalTrafficPolicy: ""

# A Secret to mount at /secrets, for the files that the TLS and SASL settings name.
secretName: ""
# For example, one that is bound to an AWS role.
serviceAccountName: ""
env: []
# The guards that the settings leave out, and Go's own memory limit, are lowered to fit the memory limit.
resources:
  requests: {cpu: 500m, memory: 256Mi}
  limits: {memory: 1536Mi}
clusterDomain: cluster.local
