apiVersion: v2
name: batchfit
description: A shared Kafka proxy that splits, flags or rejects oversized record batches
version: 0.3.0
