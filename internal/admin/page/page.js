// Keeps the page up to date with /api/v1/report.

import { clientsSection } from './clients.js'
import { html, patch } from './dom.js'
import { fetchReport } from './fetch.js'
import { select } from './filter.js'
import { findingsSection, firstStep } from './findings.js'
import { batches, count, now, number, setClock, size, timeZone } from './format.js'
import { at, joined } from './parts.js'
import { ratesSection } from './rates.js'
import { removalSection } from './removal.js'
import { stateOf, statusBar, tabTitle } from './status.js'
import { topicsSection } from './topics.js'
import { filterURL, query, revealLinked, watchView } from './view.js'

const refreshMillis = 2000
const byId = (id) => document.getElementById(id)
const sleep = (millis) => new Promise((resolve) => setTimeout(resolve, millis))

// report is the latest that arrived. failure says why there is no newer one, and since when.
let report, failure

function sectionLinks(selected) {
  const link = (id, title) => html('a', { href: `#${id}`, 'data-key': id }, title, ' ',
    html('span', 'soft', query() && `${number(selected[id].length)} of `, number(report[id].length)))
  return [
    link('findings', 'Findings'), link('topics', 'Topics'), link('clients', 'Clients'),
    report.removal && html('a', { href: '#removal' }, 'Can I remove the proxy?'),
    query() && html('a', { class: 'filter', href: filterURL('') }, 'Clear the filter'),
  ]
}

const totals = () => report.batches > 0 && html('p', 'totals soft', 'Since ', at(report.from), ': ', joined([
  batches(report.batches), count(report.records, 'record'), size(report.bytes),
  report.records_not_stored > 0 && html('span', 'lost', `${count(report.records_not_stored, 'record')} not stored`),
  report.records_in_doubt > 0 && `${count(report.records_in_doubt, 'record')} in doubt`,
], ' · '))

const footer = () => html('footer', 'soft',
  report.notes.map((note) => html('p', 'note', note)),
  html('p', '', `Times are in ${timeZone}. 1 kB is 1,000 bytes. `, html('a', { href: 'api/v1/report' }, 'This report as JSON')))

function drawStatus() {
  patch(byId('status'), [statusBar(report, failure)])
  document.title = tabTitle(report, failure)
  byId('report').classList.toggle('outdated', Boolean(failure))
}

function drawReport() {
  if (!report) return
  const selected = select(report, query())
  patch(byId('sections'), sectionLinks(selected))
  patch(byId('report'), [
    totals(),
    firstStep(report),
    findingsSection(report, selected.findings, stateOf(report, failure)),
    topicsSection(report, selected.topics),
    clientsSection(selected.clients),
    removalSection(report, selected.needs),
    ratesSection(report),
    footer(),
  ])
}

// letClickEnd waits, for a while at most, so that a control does not move away between the press and the release.
async function letClickEnd() {
  for (let waited = 0; waited < refreshMillis && document.querySelector(':is(a, button, summary):active'); waited += 100) await sleep(100)
}

async function refresh() {
  const isFirst = !report
  try {
    report = await fetchReport()
    failure = undefined
    setClock(report.now)
  } catch (error) {
    failure = { text: error.message, since: failure?.since ?? report?.now ?? new Date(now()).toISOString() }
  }
  await letClickEnd()
  try {
    drawReport()
    drawStatus()
    if (isFirst) revealLinked()
  } catch (error) {
    // After an upgrade of the proxy, an open page may not understand the report. It must not go on looking live.
    reportError(error)
    report = undefined
    failure = { text: 'The report cannot be drawn: reload the page' }
    drawStatus()
  }
  setTimeout(refresh, refreshMillis)
}

watchView(drawReport)
refresh()
