# Every key that has been released.
brokers: [kafka-1:9092, kafka-2:9092]
listen: 127.0.0.1:29092
admin: 127.0.0.1:29090
mode: flag
limit: 900 kB
compress: zstd
max-request-size: 1046528
bridge: yes
broker-ports: 13
advertise-host: proxy.internal
pprof: true
max-labels: 100
max-client-request: 64MiB
max-decompressed: 128MiB
max-connections: 500
max-producers: 1000
memory: 128MiB
stall-timeout: 1m
broker-tls: true
broker-tls-ca: ca.pem
broker-tls-cert: client.pem
broker-tls-key: client.key
tls-cert: server.pem
tls-key: server.key
tls-client-ca: ca.pem
sasl-mechanism: SCRAM-SHA-512
sasl-user: app
sasl-password-file: password
sasl-token-file: token
lend-to-anyone: false
grace: 5s
log-level: warn
log-format: json
rules:
  - topic: "logs.*"
    client-id: "shipper-*"
    mode: split
    limit: 1MiB
    compress: lz4
