// Picks what a filter matches, and what belongs to that: a topic's clients, a client's topics, and the findings of both.

export const clientKey = (id, host) => `${id}@${host}`
const ownerOf = (item) => clientKey(item.client_id, item.address)
const keyOf = (client) => clientKey(client.id, client.address)

// matcher finds the text in any name. After a prefix such as "topic:", it wants the whole of that one name.
function matcher(query) {
  const [, field, name] = query.match(/^(topic|client|host|user|group|kind):(.*)$/s) ?? []
  if (field) return (names) => names[field]?.trim() === name.trim()
  const text = query.toLowerCase()
  return (names) => Object.values(names).some((value) => value?.toLowerCase().includes(text))
}

// namesOf takes a finding or a need. A finding about the proxy has no client, which is not a client without an id.
const namesOf = (item) => ({
  client: item.address ? item.client_id : undefined, host: item.address, user: item.sasl_user, software: item.software,
  topic: item.topic, group: item.group, kind: item.kind ?? item.reason, title: item.title,
  errors: Object.keys(item.errors ?? {}).join(' '),
})

export function select(report, query) {
  const all = { findings: report.findings, topics: report.topics, clients: report.clients, needs: report.removal?.needs ?? [] }
  if (!query) return all
  const matches = matcher(query)
  const findings = all.findings.filter((f) => matches(namesOf(f)))
  const topics = new Set(all.topics.map((t) => t.name).filter((topic) => matches({ topic })))
  const clients = all.clients.filter((c) => matches({ client: c.id, host: c.address, user: c.sasl_user, software: c.software }))
  const producers = all.clients.filter((c) => c.topics?.some((topic) => topics.has(topic)))

  const named = new Set(clients.map(keyOf))
  const producing = new Set(producers.map(keyOf))
  const shownTopics = new Set([...topics, ...clients.flatMap((c) => c.topics ?? []), ...findings.map((f) => f.topic)])
  const shownClients = new Set([...named, ...producing, ...findings.map(ownerOf)])
  const isWanted = (item) => matches(namesOf(item)) || named.has(ownerOf(item))
  return {
    // A finding without a topic, such as an old API version, concerns every topic of its client.
    findings: all.findings.filter((f) => isWanted(f) || (!f.topic && producing.has(ownerOf(f)))),
    topics: all.topics.filter((t) => shownTopics.has(t.name)),
    clients: all.clients.filter((c) => shownClients.has(keyOf(c))),
    needs: all.needs.filter(isWanted),
  }
}
