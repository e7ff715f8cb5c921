// Draws the table of clients.

import { html } from './dom.js'
import { clientKey } from './filter.js'
import { number } from './format.js'
import { ago, clientCell, empty, facts, nameLink, nameLinks, row, section, table, wrappable } from './parts.js'
import { firstOf, query } from './view.js'

const idOf = (c) => `client-${clientKey(c.id, c.address)}`

const formats = { 'magic 0': 'v0 (before Kafka 0.10)', 'magic 1': 'v1 (Kafka 0.10)', 'magic 2': 'v2 (Kafka 0.11 and later)' }

function protocol(c) {
  const summary = [...c.acks.map((acks) => `acks=${acks}`), ...c.codecs.map((codec) => (codec === 'none' ? 'uncompressed' : codec))]
  return html('details', '', html('summary', '', summary.join(', ') || 'API versions'),
    facts('protocol', [
      ['Message format', c.formats.map((format) => formats[format] ?? format).join(', ')],
      ['Idempotent', c.batches > 0 && (c.transactional ? 'yes, and transactional' : c.idempotent ? 'yes' : 'no')],
      ['Lowest API versions', Object.entries(c.api_versions).map(([api, version]) => `${api}\u00a0v${version}`).join(', ')],
    ]))
}

const client = (c) => row(idOf(c), [
  clientCell(c.id, c.sasl_user),
  nameLink('host', c.address),
  c.software && html('span', 'name', wrappable(c.software), c.software_guessed && ' (a guess)'),
  c.topics?.length > 0 && nameLinks('topic', c.topics, 'client', c.id),
  number(c.batches),
  c.records_not_stored > 0 ? html('span', 'lost', number(c.records_not_stored)) : '0',
  ago(c.last_seen),
  protocol(c),
])

export function clientsSection(selected) {
  const { shown, more } = firstOf('client', selected, idOf)
  const headings = ['Client id', 'Host', 'Software', 'Topics', 'Batches', 'Records not stored', 'Last seen', 'Protocol']
  return section('clients', 'Clients', null,
    shown.length > 0 ? table('Clients', headings, shown.map(client)) : empty(query() ? 'No client matches.' : 'No client has connected.'), more)
}
