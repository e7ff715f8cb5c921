// Draws the bar that is always in view: the state of the proxy and of its cluster, and since when.

import { html } from './dom.js'
import { toneOf } from './findings.js'
import { age, count, number } from './format.js'
import { at } from './parts.js'

const states = {
  ready: ['good', 'Proxy and cluster are up'],
  starting: ['warning', 'The proxy is starting'],
  no_broker: ['error', 'No broker responds'],
  too_few_ports: ['error', 'Some brokers have no port'],
  authentication_failed: ['error', 'The proxy cannot authenticate'],
  only_seed_reachable: ['error', 'Only the seed can be dialled'],
  stopping: ['warning', 'The proxy is stopping'],
}

const modes = {
  split: 'Oversized batches are split',
  flag: 'Oversized batches are only reported, and forwarded as they are',
  reject: 'Oversized batches are rejected',
}

// stateOf takes the latest report, if there is one, and the failure to get a newer one, if there is one.
export function stateOf(report, failure) {
  if (failure) return { tone: 'error', ...failure }
  const [proxy] = report.proxies
  const [tone, text] = states[proxy?.status] ?? ['warning', 'The state of the proxy is unknown']
  return { tone, text, since: proxy?.status_since }
}

function tally(findings, state) {
  const found = findings.filter((f) => f.state === state)
  const worst = found.find((f) => f.severity === 'error') ?? found[0]
  return worst && html('span', { class: `badge ${toneOf(worst)}`, 'data-key': state }, count(found.length, `${state} finding`))
}

export function statusBar(report, failure) {
  const { tone, text, since } = stateOf(report, failure)
  const proxy = report?.proxies?.[0]
  return html('div', `bar ${tone}`,
    html('h1', '', 'batchfit'),
    html('p', 'state', html('strong', { role: 'status' }, text), ' ', since && html('span', 'since', 'since ', at(since), ` (${age(since)})`)),
    report && html('p', 'summary',
      failure ? html('strong', 'stale', 'Stale: the data below is from ', at(since)) : [tally(report.findings, 'active'), tally(report.findings, 'contained')],
      proxy && html('span', { class: 'mode', title: modes[proxy.mode] ?? '' },
        html('strong', '', proxy.mode), ' mode', proxy.rules > 0 && `, ${count(proxy.rules, 'rule')}`),
      proxy?.offload && html('span', { class: 'store', title: `${proxy.offload}: consumers must read offloaded records through batchfit` },
        'offload store ', html('strong', '', proxy.offload))))
}

// tabTitle shows trouble while the page is in the background.
export function tabTitle(report, failure) {
  const { tone, text } = stateOf(report, failure)
  if (tone !== 'good') return `${text} · batchfit`
  const active = report.findings.filter((f) => f.state === 'active').length
  return active ? `(${number(active)}) batchfit` : 'batchfit'
}
