"""Drives kafka-python: produce BOOTSTRAP TOPIC CODEC [NAME=LITERAL ...], or consume BOOTSTRAP TOPIC COUNT [NAME=LITERAL ...]."""

import ast
import logging
import sys
import time
import types

from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import KafkaError


def parse(settings):
    return {name: ast.literal_eval(value) for name, value in (setting.split("=", 1) for setting in settings)}


def produce(bootstrap, topic, codec, *settings):
    config = parse(settings)
    if token := config.get("sasl_oauth_token_provider"):
        config["sasl_oauth_token_provider"] = types.SimpleNamespace(token=lambda: token)
    producer = KafkaProducer(bootstrap_servers=bootstrap, compression_type=None if codec == "none" else codec, **config)
    sent = [(line[:8].decode(), producer.send(topic, line.rstrip(b"\n"), partition=0)) for line in sys.stdin.buffer]
    producer.flush()
    for number, future in sent:
        print(f"ok {number}" if future.succeeded() else f"error {number} {future.exception!r}")
    producer.close()


def consume(bootstrap, topic, count, *settings):
    """Reads in a group, or else partition 0 from the setting "offset"."""
    logging.basicConfig(level=logging.WARNING)
    config = parse(settings)
    if (offset := config.pop("offset", None)) is None:
        consumer = KafkaConsumer(topic, bootstrap_servers=bootstrap, group_id=topic, auto_offset_reset="earliest", **config)
    else:
        consumer = KafkaConsumer(bootstrap_servers=bootstrap, **config)
        consumer.assign([TopicPartition(topic, 0)])
        consumer.seek(TopicPartition(topic, 0), offset)
    left = int(count)
    while left > 0:
        try:
            for records in consumer.poll(1000, max_records=left).values():
                for record in records:
                    print("record", record.value.decode(), flush=True)
                left -= len(records)
        except KafkaError as error:
            print("error", repr(error), flush=True)
            time.sleep(0.1)
    consumer.close()


{"produce": produce, "consume": consume}[sys.argv[1]](*sys.argv[2:])
