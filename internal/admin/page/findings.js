// Draws the findings, each with its ways to fix it.

import { html } from './dom.js'
import { capitalized, count, number, size, sizeAgainst } from './format.js'
import { ago, at, code, empty, facts, joined, legend, nameLink, prose, section, wrappable } from './parts.js'
import { firstOf, linkedId } from './view.js'

const idOf = (f) => `finding-${f.id}`
export const toneOf = (f) => (f.state === 'contained' || f.state === 'ended' ? f.state : f.severity)

const badges = { error: 'Active error', warning: 'Active warning', contained: 'Contained', ended: 'Ended' }
const meanings = { error: 'Error: records fail', warning: 'Warning: at risk', contained: 'Contained: batchfit saves the records', ended: 'Ended' }
const places = { client: 'Client', application: 'Application', topic: 'Topic', broker: 'Broker', batchfit: 'batchfit' }

function losses(f) {
  const errors = Object.entries(f.errors ?? {})
  const totals = [
    f.records_not_stored > 0 && `${count(f.records_not_stored, 'record')} not stored`,
    f.records_in_doubt > 0 && `${count(f.records_in_doubt, 'record')} in doubt`,
  ].filter(Boolean)
  return totals.length > 0 && html('p', 'losses', html('strong', '', totals.join(', ')), ' ',
    joined(errors.map(([name, n]) => [code(name), errors.length > 1 && ` (${number(n)})`]), ' '))
}

const figures = (f) => f.limit_bytes > 0 && facts('figures', [
  ['Limit', size(f.limit_bytes)],
  ['Largest batch', f.largest_batch_bytes > 0 && sizeAgainst(f.largest_batch_bytes, f.limit_bytes)],
  ['Largest record', f.largest_record_bytes > 0 && sizeAgainst(f.largest_record_bytes, f.limit_bytes)],
])

// evidence gives exact sizes in the units of all the others. The exact one is the tooltip.
const evidence = (text) => html('p', 'evidence', text.split(/(?<=\s)(\d{4,}) bytes\b/).map((part, i) =>
  (i % 2 ? html('abbr', { title: count(Number(part), 'byte') }, size(Number(part))) : prose(part))))

const record = (r) => html('details', 'record', html('summary', '', 'Find the latest such record'),
  facts('place', [
    ['Partition', String(r.partition)],
    ['Timestamp', r.timestamp ? [code(r.timestamp), ' ', code(String(Date.parse(r.timestamp)))] : 'none in this message format'],
    ['SHA-256 of the key starts with', r.key_sha256_prefix && code(r.key_sha256_prefix)],
    ['Key', r.key_sha256_prefix ? count(r.key_bytes, 'byte') : 'null'],
    ['Headers', count(r.header_bytes, 'byte')],
    ['Value', count(r.value_bytes, 'byte')],
  ]))

const stub = (s) => facts('place stub', [
  ['Partition', String(s.partition)],
  ['Offset', code(String(s.offset))],
  ['Object', s.object ? code(s.object) : 'none: the stub is malformed'],
  ['Value', s.object && count(s.value_bytes ?? 0, 'byte')],
])

// saysMore is false for a text such as "set the topic's max.message.bytes to 2000000".
const saysMore = (c) => c.text.replace(/^set (the (producer|consumer|topic|broker)'s |batchfit's )?/, '') !== `${c.setting} to ${c.value}`

function change(c, i, changes) {
  const before = changes[i - 1]?.library
  const setting = c.setting && html('p', 'setting', code(c.setting), c.value && [' = ', code(c.value)])
  return [
    c.library && !before && html('p', 'joint soft', i > 0 ? 'And, by' : 'By', ' the client’s library:'),
    i > 0 && !c.library && html('p', 'joint soft', 'And:'),
    html('div', 'change', html('span', 'where', c.library && c.library === before ? 'and' : c.library || places[c.where] || c.where),
      html('div', '', setting, saysMore(c) && html('p', setting ? 'text soft' : 'text', prose(capitalized(c.text)), '.'))),
  ]
}

const option = (o, i) => html('li', '', html('span', 'number', `${i + 1}.`),
  html('div', '', o.changes.map(change), o.note && html('p', 'note soft', prose(o.note))))

function remedy(f) {
  const options = f.options ?? []
  if (options.length === 0) return f.state !== 'ended' && f.remedy && html('div', 'remedy', html('h4', '', 'Fix'), html('p', '', prose(f.remedy)))
  return html('div', 'remedy', html('h4', '', options.length > 1 ? 'Fix: any one of these is enough' : 'Fix'),
    html('ol', 'options', options.map(option)))
}

function finding(f) {
  const id = idOf(f), tone = toneOf(f)
  return html('article', { id, class: `finding card ${tone}${id === linkedId() ? ' linked' : ''}`, tabindex: -1 },
    html('div', 'heading',
      html('h3', '', html('span', `badge ${tone}`, badges[tone]), ' ', html('a', { href: `#${id}`, title: 'Link to this finding' }, f.title)),
      html('p', 'times soft', 'first seen ', at(f.first_seen), ' · ', f.ended_at ? ['ended ', at(f.ended_at)] : ['last seen ', ago(f.last_seen)])),
    html('div', 'columns',
      html('div', 'account',
        facts('subject', [
          ['Topic', f.topic && nameLink('topic', f.topic)],
          ['Group', f.group && nameLink('group', f.group)],
          ['Client', (f.client_id || f.address) && nameLink('client', f.client_id)],
          ['Host', f.address && nameLink('host', f.address)],
          ['SASL user', f.sasl_user && nameLink('user', f.sasl_user)],
          ['Software', f.software && wrappable(f.software)],
        ]),
        figures(f), losses(f), evidence(f.evidence), f.record && record(f.record), f.stub && stub(f.stub)),
      remedy(f)))
}

// firstStep is shown whatever the findings are: a proxy that has had no traffic may have some about itself.
export function firstStep({ batches, proxies: [proxy] }) {
  if (batches > 0) return null
  if (proxy.transparent) {
    return html('p', 'first-step empty card', 'No batches yet. Run ', code('batchfit redirect'), ', then start a producer with its usual ', code('bootstrap.servers'), '.')
  }
  const bootstrap = proxy.published ?? proxy.bootstrap
  const [, anyHostPort] = bootstrap.match(/^(?:0\.0\.0\.0|\[::\])?:(\d+)$/) ?? []
  return html('p', 'first-step empty card', 'No batches yet. Point a producer’s ', code('bootstrap.servers'), ' at ',
    anyHostPort ? ['port ', code(anyHostPort), ' of the proxy’s host'] : code(bootstrap), '.')
}

// verdict says what it means that no current finding is listed.
function verdict(report, state) {
  const current = report.findings.filter((f) => f.state !== 'ended').length
  if (current > 0) return empty(`The filter hides ${count(current, 'current finding')}.`)
  if (state.tone !== 'good') return empty(`${state.text}, so the lack of a current finding proves nothing.`)
  if (report.batches === 0) return empty(report.findings.length > 0 ? 'No current finding.' : 'No findings yet.')
  return empty(report.findings.length > 0 ? 'Nothing is wrong now.' : 'Nothing is wrong.')
}

export function findingsSection(report, selected, state) {
  const wanted = new Set(selected)
  const listed = report.findings.filter((f) => wanted.has(f) || idOf(f) === linkedId())
  const isGone = linkedId().startsWith('finding-') && !listed.some((f) => idOf(f) === linkedId())
  const { shown, more } = firstOf('finding', listed, idOf)
  return section('findings', 'Findings', shown.length > 0 && legend(meanings),
    isGone && html('p', { id: linkedId(), class: 'empty card', tabindex: -1 }, 'The linked finding is not in the report. The proxy may have restarted since.'),
    listed.every((f) => f.state === 'ended') && verdict(report, state),
    shown.map(finding), more)
}
