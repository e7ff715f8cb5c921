// Drives kafka-node with its defaults (acks=1, timeout_ms 100): produce BOOTSTRAP TOPIC PARTITIONS.
// All lines go in one call, in equal runs to the partitions.
const fs = require('fs')
const { KafkaClient, Producer } = require('kafka-node')

const [, kafkaHost, topic, partitions] = process.argv.slice(2)
const lines = fs.readFileSync(0, 'utf8').trimEnd().split('\n')
const run = lines.length / Number(partitions)
const payloads = Array.from({ length: Number(partitions) }, (_, partition) => ({
  topic, partition, messages: lines.slice(partition * run, (partition + 1) * run),
}))

const client = new KafkaClient({ kafkaHost })
const producer = new Producer(client)
producer.on('ready', () =>
  producer.send(payloads, (error) => {
    console.log(lines.map((line) => (error ? `error ${line.slice(0, 8)} ${error.message}` : `ok ${line.slice(0, 8)}`)).join('\n'))
    client.close()
  }),
)
