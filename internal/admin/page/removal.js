// Draws which clients have needed the proxy.

import { html } from './dom.js'
import { capitalized, duration, number } from './format.js'
import { ago, at, clientCell, empty, nameLink, prose, row, section, table } from './parts.js'
import { firstOf } from './view.js'

const idOf = (n) => `need-${JSON.stringify([n.client_id, n.address, n.sasl_user, n.topic, n.reason, n.soft_limit])}`

const tones = { yes: 'good', no: 'contained', unknown: 'ended' }

const reasons = {
  split: 'Batches were split',
  compressed: 'Batches were compressed to fit',
  regrouped: 'Requests were made smaller',
  bridged: 'An old message format was converted',
  offloaded: 'Records were offloaded',
  resolved: 'It consumed offloaded records',
}

const need = (n) => row(idOf(n), [
  clientCell(n.client_id, n.sasl_user),
  nameLink('host', n.address),
  n.topic && nameLink('topic', n.topic),
  [reasons[n.reason] ?? n.reason, n.soft_limit && html('p', 'soft', 'Only for batchfit’s own limit: the broker would take them whole')],
  number(n.batches),
  at(n.first_needed),
  ago(n.last_needed),
])

// answer takes the text apart: the words before its first colon, the grounds, and the caveats with which it ends.
function answer({ answer, text, caveats }) {
  const [, lead, grounds] = text.replace(caveats.join(' '), '').match(/^(?:([^:.]*): )?(.*)$/s)
  return html('div', 'answer card',
    lead && html('p', '', html('span', `badge ${tones[answer]}`, lead)),
    html('p', '', prose(capitalized(grounds))),
    caveats.map((caveat) => html('p', 'soft', prose(caveat))))
}

export function removalSection({ removal }, selected) {
  if (!removal) return null
  const { shown, more } = firstOf('need', selected, idOf, 'row')
  const headings = ['Client id', 'Host', 'Topic', 'Why it needed the proxy', 'Batches', 'First', 'Last']
  return section('removal', 'Can I remove the proxy?',
    html('p', 'soft', `Watched for ${duration(removal.watched_seconds)}, since `, at(removal.watching_since)),
    answer(removal),
    shown.length > 0 ? table('Clients that needed the proxy', headings, shown.map(need)) : removal.needs.length > 0 && empty('None of those clients matches the filter.'),
    more)
}
