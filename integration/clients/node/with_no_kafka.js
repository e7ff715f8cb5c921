// Drives no-kafka, which sends Fetch v0: consume BOOTSTRAP TOPIC COUNT [NAME=NUMBER ...].
const { SimpleConsumer } = require('no-kafka')

const [, connectionString, topic, count, ...settings] = process.argv.slice(2)
const options = Object.fromEntries(settings.map((setting) => setting.split('=')).map(([name, value]) => [name, Number(value)]))
const consumer = new SimpleConsumer({ connectionString, idleTimeout: 100, logger: { logFunction: console.error }, ...options })

let left = Number(count)
function print(messages) {
  for (const { message } of messages) console.log(`record ${message.value}`)
  if ((left -= messages.length) <= 0) setTimeout(() => consumer.end(), 0)
}
consumer.init().then(() => consumer.subscribe(topic, 0, { offset: options.offset ?? 0 }, print))
