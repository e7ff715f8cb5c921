"""Drives kafka-python: produce BOOTSTRAP TOPIC CODEC [NAME=LITERAL ...], or consume BOOTSTRAP TOPIC COUNT."""

import ast
import itertools
import sys
import types

from kafka import KafkaConsumer, KafkaProducer


def produce(bootstrap, topic, codec, *settings):
    config = {name: ast.literal_eval(value) for name, value in (setting.split("=", 1) for setting in settings)}
    if token := config.get("sasl_oauth_token_provider"):
        config["sasl_oauth_token_provider"] = types.SimpleNamespace(token=lambda: token)
    producer = KafkaProducer(bootstrap_servers=bootstrap, compression_type=None if codec == "none" else codec, **config)
    sent = [(line[:8].decode(), producer.send(topic, line.rstrip(b"\n"), partition=0)) for line in sys.stdin.buffer]
    producer.flush()
    for number, future in sent:
        print(f"ok {number}" if future.succeeded() else f"error {number} {future.exception!r}")
    producer.close()


def consume(bootstrap, topic, count):
    consumer = KafkaConsumer(topic, bootstrap_servers=bootstrap, group_id=topic, auto_offset_reset="earliest")
    for record in itertools.islice(consumer, int(count)):
        print("record", record.value.decode())
    consumer.close()


{"produce": produce, "consume": consume}[sys.argv[1]](*sys.argv[2:])
