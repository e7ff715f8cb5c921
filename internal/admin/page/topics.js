// Draws each topic's batch sizes against its limit.

import { batchColours, sizeChart } from './charts.js'
import { html } from './dom.js'
import { batches, count, size, sizeAgainst } from './format.js'
import { code, empty, facts, legend, nameLink, nameLinks, section } from './parts.js'
import { firstOf, query } from './view.js'

const idOf = (t) => `topic-${t.name}`

const outcomes = {
  fit: 'within the limit',
  split: 'too large, and split',
  compressed: 'too large, and compressed to fit',
  offloaded: 'too large, with records to offload',
  flagged: 'too large, and forwarded unchanged',
  rejected: 'rejected by batchfit, as too large or for a forged stub',
  unsplittable: 'too large, and impossible to split',
  ended: 'too large, and given a final error to stop the retries',
  unsent: 'too large, and not sent before the connection closed',
  regrouped: 'sent in a smaller request',
  bridged: 'converted from an old message format',
}
const order = Object.keys(outcomes)

function limitSource({ limit_source: source, limit_bytes: bytes }) {
  const value = code(String(bytes))
  return {
    topic: ['Topic: ', code('max.message.bytes'), ' = ', value],
    broker: ['Broker: ', code('message.max.bytes'), ' = ', value],
    segment: ['Topic: ', code('segment.bytes'), ' = ', value],
    operator: ['batchfit: ', code('--limit'), ' or a rule = ', value],
    request: [value, ' is what ', code('--max-request-size'), ' leaves'],
    learned: [value, ' is learned from the broker’s responses'],
    assumed: [value, ' is Kafka’s default, and only assumed'],
  }[source] ?? value
}

function topic(t, clientIds) {
  return html('article', { id: idOf(t), class: 'topic card', tabindex: -1 },
    html('div', 'heading', html('h3', '', nameLink('topic', t.name)), t.limit_bytes > 0 && html('p', 'soft', `limit ${size(t.limit_bytes)}`)),
    t.limit_bytes > 0 && html('p', 'source soft', limitSource(t)),
    sizeChart(t),
    facts('sizes', [
      ['Median', size(t.p50_bytes)],
      ['p99', size(t.p99_bytes)],
      ['Largest', sizeAgainst(t.max_bytes, t.limit_bytes)],
    ]),
    html('ul', 'outcomes', Object.entries(t.outcomes ?? {}).sort(([a], [b]) => order.indexOf(a) - order.indexOf(b)).map(([outcome, n]) =>
      html('li', { 'data-key': outcome }, `${batches(n)} ${outcomes[outcome] ?? outcome}`))),
    t.records_not_stored > 0 && html('p', 'lost', `${count(t.records_not_stored, 'record')} not stored`),
    clientIds.length > 0 && html('p', 'related', html('span', 'soft', clientIds.length > 1 ? 'Clients ' : 'Client '), nameLinks('client', clientIds, 'topic', t.name)))
}

export function topicsSection(report, selected) {
  const { shown, more } = firstOf('topic', selected, idOf)
  const producers = new Map(shown.map((t) => [t.name, new Set()]))
  for (const client of report.clients) {
    for (const name of client.topics ?? []) producers.get(name)?.add(client.id)
  }
  if (shown.length === 0) return section('topics', 'Topics', null, empty(query() ? 'No topic matches.' : 'Topics appear with their first batch.'))
  return section('topics', 'Topics: batch sizes against the limit', legend(batchColours),
    html('div', 'cards', shown.map((t) => topic(t, [...producers.get(t.name)]))), more)
}
