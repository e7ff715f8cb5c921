// The pieces that several sections are made of.

import { html } from './dom.js'
import { age, moment, number } from './format.js'
import { filterURL } from './view.js'

// wrappable lets a name that may be wider than a phone wrap at its punctuation, and not in the middle of a word. The 32 hex
// digits of an offloaded object's name wrap in two.
export const wrappable = (text) =>
  text.split(/(\S{24,})/).map((part, i) => (i % 2 ? part.split(/(?<=[._/=:,(])|(?<=[0-9a-f]{16})(?=[0-9a-f]{16}\b)/).map((piece) => [piece, html('wbr', '')]) : part))

export const code = (text) => html('code', '', wrappable(text))

// prose sets flags as code, which also keeps a line from breaking after their dashes.
export const prose = (text) => text.split(/(?<=^|[\s(])(--[a-z][a-z-]*)/).map((part, i) => (i % 2 ? code(part) : wrappable(part)))

export const empty = (...children) => html('p', 'empty card', children)
export const joined = (items, separator) => items.filter(Boolean).map((item, i) => [i > 0 && separator, item])

const time = (at, text) => html('time', { datetime: at, title: at }, text)
export const at = (when) => time(when, moment(when))
export const ago = (when) => time(when, `${age(when)} ago`)

// nameLink sets the filter to one topic, client, host, user or group.
export const nameLink = (field, name, text = name || '(no id)') =>
  html('a', { class: 'filter name', href: filterURL(`${field}:${name}`), 'data-key': `${field}:${name}` }, wrappable(text))

// nameLinks links to the first few names. The rest are found by the filter for their owner.
export function nameLinks(field, names, ownerField, owner) {
  const most = 4
  const links = names.slice(0, most).map((name) => nameLink(field, name))
  return joined([...links, names.length > most && nameLink(ownerField, owner, `and ${number(names.length - most)} more`)], ', ')
}

// facts lists pairs of a label and a value, and leaves out those without a value.
export const facts = (className, pairs) => html('dl', `${className} facts`,
  pairs.filter(([, value]) => value).map(([label, value]) => html('div', { 'data-key': label }, html('dt', '', label), html('dd', '', value))))

// legend takes the meaning of each class that gives a colour.
export const legend = (meanings) => html('ul', { class: 'legend', 'aria-label': 'Legend' },
  Object.entries(meanings).map(([tone, meaning]) => html('li', '', html('span', `swatch ${tone}`), meaning)))

export const section = (id, title, aside, ...children) =>
  html('section', { id, tabindex: -1 }, html('div', 'heading', html('h2', '', title), aside), children)

// table scrolls sideways by itself on a narrow screen, and takes the focus so that the keyboard can scroll it.
export const table = (label, headings, rows) =>
  html('div', { class: 'scroll card', tabindex: 0, role: 'region', 'aria-label': label },
    html('table', '', html('thead', '', html('tr', '', headings.map((text) => html('th', { scope: 'col' }, text)))), html('tbody', '', rows)))

export const row = (id, cells) => html('tr', { id, tabindex: -1 }, cells.map((cell) => html('td', '', cell || '–')))

export const clientCell = (id, user) => [nameLink('client', id), user && html('p', 'soft', 'SASL user ', nameLink('user', user))]
