image: batchfit:latest # built from the Dockerfile, in your registry
replicas: 2

# The settings file. The chart sets listen, admin and advertise-host. Rules reload without a restart.
settings:
  brokers: [] # required
  mode: split

# A Secret to mount at /secrets, for the files that the TLS and SASL settings name.
secretName: ""
# For example, one that is bound to an AWS role.
serviceAccountName: ""
env:
  - {name: GOMEMLIMIT, value: 1200MiB}
resources:
  requests: {cpu: 500m, memory: 256Mi}
  limits: {memory: 1536Mi}
clusterDomain: cluster.local
