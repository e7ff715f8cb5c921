// Draws the traffic of the last five minutes.

import { batchColours, timeChart } from './charts.js'
import { html } from './dom.js'
import { number, size } from './format.js'
import { legend, section } from './parts.js'

const stepSeconds = 5

const byColour = ({ batches, oversized, failed = 0, oversized_failed: both = 0 }) =>
  ({ fit: batches - oversized - failed + both, oversized: oversized - both, failed })

export function ratesSection(report) {
  const steps = report.rates.slice(0, -1) // the latest is not complete
  if (steps.length === 0) return null
  const card = (title, field, format, counts = (step) => ({ total: step[field] })) => {
    const perSecond = (n) => `${format(n / stepSeconds)}/s`
    return html('article', 'card',
      html('div', 'heading', html('h3', '', title), html('p', 'soft', perSecond(steps.at(-1)[field]))),
      timeChart(`${title} a second`, steps.map(counts), perSecond))
  }
  return section('rates', 'All traffic, in the last five minutes', legend({ ...batchColours, total: 'Total' }),
    html('div', 'cards', card('Batches', 'batches', number, byColour), card('Records', 'records', number), card('Bytes', 'bytes', size)))
}
