// Draws /api/v1/report. Client ids and topic names are users' text, so they only ever become text nodes.

const refreshMillis = 2000
const stepSeconds = 5
const shown = { findings: 5, topics: 9, clients: 20 }
const byId = (id) => document.getElementById(id)
let report

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value)
  node.append(...children)
  return node
}
const html = (tag, className, ...children) => fill(document.createElement(tag), className ? { class: className } : {}, children)
const svg = (tag, attributes, ...children) => fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children)
const empty = (text) => html('p', 'card empty', text)
const number = (n) => n.toLocaleString('en', { maximumFractionDigits: n < 100 ? 1 : 0 })

function size(bytes) {
  const unit = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4)
  const value = bytes / 1000 ** unit
  return `${value.toFixed(unit > 0 && value < 10 ? 1 : 0)} ${['B', 'kB', 'MB', 'GB', 'TB'][unit]}`
}

// some draws the first of the items, and a button for more.
function some(name, items, draw) {
  const nodes = items.slice(0, shown[name]).map(draw)
  if (items.length <= shown[name]) return { nodes, more: [] }
  const button = html('button', '', `Show more (${number(items.length - shown[name])} further ${name})`)
  button.onclick = () => {
    shown[name] *= 4
    render()
  }
  return { nodes, more: [button] }
}

function finding(f) {
  return html('article', `card finding ${f.severity}`,
    html('div', 'heading',
      html('h3', '', html('span', 'severity', f.severity), f.title),
      html('span', 'soft', `last at ${new Date(f.last_seen).toLocaleTimeString()}`)),
    html('p', '', f.evidence),
    html('p', '', html('strong', '', 'Remedy: '), f.remedy))
}

const width = 360, ceiling = 14, floor = 78

function chart(label, ...children) {
  return svg('svg', { viewBox: `0 0 ${width} ${floor + 15}`, role: 'img', 'aria-label': label },
    svg('line', { class: 'axis', x1: 0, x2: width, y1: floor, y2: floor }), ...children)
}

function bar(className, from, to, share, title) {
  const height = share > 0 ? Math.max(share * (floor - ceiling), 2) : 0
  return svg('rect', { class: className, x: from, width: Math.max(to - from - 0.8, 1), y: floor - height, height }, svg('title', {}, title))
}

const tick = (x, text, anchor = 'middle') => svg('text', { x, y: floor + 13, 'text-anchor': anchor }, text)

function topic(t) {
  const low = Math.log10(Math.max(Math.min(t.sizes[0].from_bytes, t.limit_bytes / 1000), 10)) - 0.1
  const high = Math.log10(Math.max(t.sizes.at(-1).to_bytes, t.limit_bytes * 8)) + 0.1
  const x = (bytes) => (Math.max(Math.log10(bytes) - low, 0) / (high - low)) * width
  const most = Math.max(...t.sizes.map((b) => b.batches))
  const ticks = []
  for (let power = Math.ceil(low + 0.2); power < high - 0.2; power++) ticks.push(tick(x(10 ** power), size(10 ** power).replace('.0', '')))
  const limit = x(t.limit_bytes)
  return html('article', 'card topic',
    html('div', 'heading', html('h3', '', t.name), html('span', 'soft', `limit ${number(t.limit_bytes)} B (${t.limit_source})`)),
    chart(`Batch sizes of ${t.name}`, ...ticks,
      ...t.sizes.map((b) => bar(b.from_bytes > t.limit_bytes ? 'over' : 'fit', x(b.from_bytes), x(b.to_bytes), b.batches / most,
        `${number(b.batches)} from ${size(b.from_bytes)} to ${size(b.to_bytes)}`)),
      svg('line', { class: 'limit', x1: limit, x2: limit, y1: ceiling - 3, y2: floor }),
      svg('text', { class: 'limit', x: limit, y: ceiling - 6, 'text-anchor': 'middle' }, 'limit')),
    html('p', 'soft', `p50 ${size(t.p50_bytes)} · p99 ${size(t.p99_bytes)} · max ${size(t.max_bytes)}`),
    html('p', 'soft', Object.entries(t.outcomes).map(([outcome, n]) => `${number(n)} ${outcome}`).join(' · ')))
}

// rate leaves out the latest step, which is not complete.
function rate(title, field, format, part) {
  const steps = report.rates.slice(0, -1)
  const most = Math.max(...steps.map((s) => s[field]), 1)
  const x = (i) => (i / steps.length) * width
  const bars = (className, name) => steps.map((s, i) => bar(className, x(i), x(i + 1), s[name] / most, `${format(s[name] / stepSeconds)} a second`))
  const latest = (name) => format(steps.at(-1)[name] / stepSeconds)
  return html('article', 'card',
    html('div', 'heading', html('h3', '', title), html('span', 'soft', part ? `${latest(field)}, of which ${latest(part)} ${part}` : latest(field))),
    chart(title, ...bars('fit', field), ...(part ? bars('over', part) : []), tick(0, '5 min ago', 'start'), tick(width, 'now', 'end')))
}

function client(c) {
  const list = (items) => items.join(', ') || '–'
  const idempotent = c.transactional ? 'transactional' : c.idempotent ? 'yes' : 'no'
  return html('tr', '', ...[
    c.id || '(no id)', (c.software || '–') + (c.software_guessed ? ' (a guess)' : ''), c.address, number(c.batches),
    list(c.formats), list(c.codecs), list(c.acks), c.batches ? idempotent : '–',
    list(Object.entries(c.api_versions).map(([api, version]) => `${api}\u00a0v${version}`)),
  ].map((text) => html('td', '', text)))
}

function render() {
  if (!report) return
  const put = (id, { nodes, more }, otherwise) => byId(id).replaceChildren(...(nodes.length ? nodes : [empty(otherwise)]), ...more)
  byId('totals').textContent = report.batches
    ? `${number(report.batches)} batches · ${number(report.records)} records · ${size(report.bytes)} since ${new Date(report.from).toLocaleString()}`
    : ''
  put('findings', some('findings', report.findings, finding),
    report.batches ? 'Nothing is wrong.' : 'No batches yet. Point a producer at the proxy’s bootstrap address.')
  const wanted = byId('filter').value.toLowerCase()
  put('topics', some('topics', report.topics.filter((t) => t.name.toLowerCase().includes(wanted)), topic),
    wanted ? 'No topic matches.' : 'Topics appear with their first batch.')
  byId('rates').replaceChildren(rate('Batches a second', 'batches', number, 'oversized'), rate('Records a second', 'records', number), rate('Bytes a second', 'bytes', size))

  const { nodes, more } = some('clients', report.clients, client)
  const headings = ['Client', 'Software', 'Address', 'Batches', 'Format', 'Codec', 'Acks', 'Idempotent', 'API versions'].map((text) => html('th', '', text))
  put('clients', { nodes: nodes.length ? [html('div', 'card scroll', html('table', '', html('tr', '', ...headings), ...nodes))] : [], more }, 'No client has connected.')
  byId('notes').replaceChildren(...report.notes.map((note) => html('p', 'soft', note)))
}

async function refresh() {
  try {
    report = await (await fetch('api/v1/report')).json()
    if (getSelection().isCollapsed) render() // redrawing would drop text that is being copied
    Object.assign(byId('status'), { textContent: 'live', className: '' })
  } catch {
    Object.assign(byId('status'), { textContent: 'the proxy does not respond', className: 'error' })
  }
  setTimeout(refresh, refreshMillis)
}

byId('filter').oninput = render
refresh()
