# Kafka and batchfit: docker compose -f deploy/compose.yaml up --build
# Then produce to 127.0.0.1:19092, and open http://127.0.0.1:19090.
services:
  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
  batchfit:
    build: ..
    depends_on: [kafka]
    environment:
      BATCHFIT_BROKERS: kafka:9092
      BATCHFIT_LISTEN: 0.0.0.0:19092
      BATCHFIT_BROKER_PORTS: 3
      BATCHFIT_ADVERTISE_HOST: 127.0.0.1
      BATCHFIT_ADMIN: 0.0.0.0:19090
    ports:
      - 127.0.0.1:19090:19090
      - 127.0.0.1:19092-19095:19092-19095
    volumes: [state:/state] # the journal
    read_only: true
    cap_drop: [ALL]
    stop_grace_period: 35s
volumes:
  state:
