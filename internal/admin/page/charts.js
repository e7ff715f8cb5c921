// Draws the bar charts. Across, positions are percentages, so that labels keep their size at any width.

import { svg } from './dom.js'
import { batches, size } from './format.js'

const ceiling = 16, floor = 76
const percent = (share) => `${(100 * share).toFixed(2)}%`

export const batchColours = { fit: 'Within the limit', oversized: 'Over the limit, no error', failed: 'Failed, at any size' }

const label = (x, y, text, anchor = 'middle') => svg('text', { x: percent(x), y, 'text-anchor': anchor }, text)
const tick = (x, text, anchor) => label(x, floor + 14, text, anchor)

const chart = (name, ...children) => svg('svg', { height: floor + 18, role: 'img', 'aria-label': name },
  svg('line', { class: 'axis', x1: 0, x2: '100%', y1: floor, y2: floor }), children)

// bar stacks counts, each under the class of its colour. One failure among a million batches still shows.
function bar(from, to, counts, most, title) {
  let y = floor
  return svg('g', {}, svg('title', {}, title), Object.entries(counts).filter(([, n]) => n > 0).map(([tone, n]) => {
    const height = Math.max(Math.round((n / most) * (floor - ceiling)), 3)
    y -= height
    return svg('rect', { class: tone, x: percent(from), width: percent(Math.max(to - from - 0.002, 0.006)), y, height })
  }))
}

export function sizeChart(topic) {
  const sizes = topic.sizes ?? [], limit = topic.limit_bytes
  if (sizes.length === 0 || limit <= 0) return null
  const low = Math.log10(Math.max(Math.min(sizes[0].from_bytes, limit / 1000), 10)) - 0.1
  const high = Math.log10(Math.max(sizes.at(-1).to_bytes, limit * 8)) + 0.1
  const x = (bytes) => Math.max(Math.log10(bytes) - low, 0) / (high - low)
  const most = Math.max(...sizes.map((b) => b.batches))
  const ticks = []
  for (let power = Math.ceil(low + 0.2); power < high - 0.2; power += high - low > 5.5 ? 2 : 1) {
    ticks.push(tick(x(10 ** power), size(10 ** power).replace('.0', '')))
  }
  const bars = sizes.map(({ from_bytes: from, to_bytes: to, batches: all, failed = 0, oversized = 0 }) =>
    bar(x(from), x(to), { fit: all - failed - oversized, oversized, failed }, most,
      `${batches(all)} of ${size(from)} to ${size(to)}: ${oversized} over the limit with no error, ${failed} failed`))
  return chart(`Batch sizes of ${topic.name}`, ticks, bars,
    svg('line', { class: 'limit', x1: percent(x(limit)), x2: percent(x(limit)), y1: ceiling - 3, y2: floor }),
    label(x(limit), ceiling - 6, 'limit'))
}

// timeChart takes the counts of each step, oldest first, and a function that words a step's total.
export function timeChart(name, steps, inWords) {
  const totals = steps.map((counts) => Object.values(counts).reduce((sum, n) => sum + n))
  const most = Math.max(...totals)
  return chart(name, steps.map((counts, i) => bar(i / steps.length, (i + 1) / steps.length, counts, most, inWords(totals[i]))),
    most > 0 && label(0, ceiling - 6, `peak ${inWords(most)}`, 'start'), tick(0, '5 min earlier', 'start'), tick(1, 'latest', 'end'))
}
