"""Drives librdkafka: produce BOOTSTRAP TOPIC CODEC [NAME=VALUE ...], or consume BOOTSTRAP TOPIC COUNT [NAME=VALUE ...]."""

import sys

from confluent_kafka import Consumer, Producer


def report(error, message):
    number = message.value()[:8].decode()
    print(f"error {number} {error}" if error else f"ok {number}", flush=True)


def produce(bootstrap, topic, codec, *settings):
    config = dict(setting.split("=", 1) for setting in settings)
    producer = Producer({"bootstrap.servers": bootstrap, "compression.type": codec, **config})
    producer.list_topics(topic, timeout=30)
    for line in sys.stdin.buffer:
        while len(producer) > 50_000:
            producer.poll(0.1)
        producer.produce(topic, line.rstrip(b"\n"), partition=0, on_delivery=report)
        producer.poll(0)
    producer.flush()


def consume(bootstrap, topic, count, *settings):
    config = dict(setting.split("=", 1) for setting in settings)
    consumer = Consumer({"bootstrap.servers": bootstrap, "group.id": topic, "auto.offset.reset": "earliest", **config})
    consumer.subscribe([topic])
    for _ in range(int(count)):
        while (message := consumer.poll()).error():
            print("error", message.error(), flush=True)
        print("record", message.value().decode(), flush=True)
    consumer.close()


{"produce": produce, "consume": consume}[sys.argv[1]](*sys.argv[2:])
