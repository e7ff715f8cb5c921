# Keys are the flags of "batchfit serve". Check this file with: batchfit check --config batchfit.yaml
brokers:
  - localhost:9092

# Watch every topic, and change nothing ...
mode: flag

# ... apart from these. The first rule that matches applies. Rules reload when this file changes.
rules:
  - topic: "span*"
    mode: split
  - topic: "logs.*"
    client-id: "shipper-*"
    mode: split
    limit: 900kB
    compress: lz4
