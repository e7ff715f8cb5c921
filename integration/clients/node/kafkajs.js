// Drives KafkaJS: produce BOOTSTRAP TOPIC CODEC [second=N | messages=N], or consume BOOTSTRAP TOPIC COUNT.
// All lines go in one call, or with messages=N that many in each. With second=N, the last N go to partition 1.
const fs = require('fs')
const { Kafka, CompressionCodecs, CompressionTypes, logLevel } = require('kafkajs')

CompressionCodecs[CompressionTypes.Snappy] = require('kafkajs-snappy')
CompressionCodecs[CompressionTypes.LZ4] = new (require('kafkajs-lz4'))().codec

const [job, bootstrap, topic, argument, ...rest] = process.argv.slice(2)
const settings = Object.fromEntries(rest.map((setting) => setting.split('=')))
const kafka = new Kafka({ brokers: [bootstrap], logLevel: logLevel.NOTHING })

async function produce() {
  const lines = fs.readFileSync(0, 'utf8').trimEnd().split('\n')
  const first = lines.length - Number(settings.second ?? 0)
  const messages = lines.map((value, i) => ({ value, partition: i < first ? 0 : 1 }))
  const producer = kafka.producer()
  await producer.connect()
  const compression = ['none', 'gzip', 'snappy', 'lz4'].indexOf(argument)
  while (messages.length > 0) {
    const sent = messages.splice(0, Number(settings.messages ?? lines.length))
    const error = await producer.sendBatch({ topicMessages: [{ topic, messages: sent }], compression }).then(() => null, (e) => e)
    for (const { value } of sent) {
      console.log(error ? `error ${value.slice(0, 8)} ${error.message}` : `ok ${value.slice(0, 8)}`)
    }
  }
  await producer.disconnect()
}

async function consume() {
  const consumer = kafka.consumer({ groupId: topic, maxWaitTimeInMs: 100 })
  consumer.on(consumer.events.CRASH, ({ payload }) => console.log(`error ${payload.error.message} (restarts: ${payload.restart})`))
  await consumer.connect()
  await consumer.subscribe({ topic, fromBeginning: true })
  let left = Number(argument)
  await new Promise((done) =>
    consumer.run({
      eachMessage: async ({ message }) => {
        console.log(`record ${message.value}`)
        if (--left === 0) done()
      },
    }),
  )
  await consumer.disconnect()
}

;({ produce, consume })[job]()
