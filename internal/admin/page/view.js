// Keeps what the reader has chosen to see: the filter and the linked item, which are in the URL, and the lists' lengths.

import { html, inUse } from './dom.js'
import { count } from './format.js'

const input = document.getElementById('filter')
const lengths = { finding: 5, topic: 9, client: 20, need: 10 }

const typed = () => new URLSearchParams(location.search).get('q') ?? ''
export const query = () => typed().trim()
export const linkedId = () => location.hash.slice(1)
export const filterURL = (text) => (text ? `?${new URLSearchParams({ q: text })}`.replaceAll('%3A', ':') : location.pathname)

// firstOf returns the start of a list, and a button for more. The linked item is shown wherever it stands, and so is one
// that is in use and has moved down the list.
export function firstOf(list, items, idOf, noun = list) {
  const isHeld = (id) => id === linkedId() || inUse(document.getElementById(id))
  const shown = items.filter((item, i) => i < lengths[list] || isHeld(idOf(item)))
  const hidden = items.length - shown.length
  const more = hidden > 0 && html('button', { class: 'more', type: 'button', 'data-list': list, 'data-next': idOf(items[lengths[list]]) },
    `Show more (${count(hidden, `further ${noun}`)})`)
  return { shown, more }
}

export function revealLinked() {
  const node = document.getElementById(linkedId())
  node?.scrollIntoView()
  node?.focus({ preventScroll: true })
}

// watchView calls draw whenever the reader changes the view.
export function watchView(draw) {
  let typing = false // one spell of typing is one step in the history
  const followURL = () => {
    typing = false
    input.value = typed()
    draw()
  }
  input.value = typed()
  input.addEventListener('input', () => {
    history[typing ? 'replaceState' : 'pushState'](null, '', filterURL(input.value))
    typing = true
    draw()
  })
  input.addEventListener('change', () => (typing = false))
  input.form.addEventListener('submit', (event) => event.preventDefault())
  addEventListener('popstate', followURL)
  addEventListener('hashchange', revealLinked)

  addEventListener('keydown', (event) => {
    if (event.key !== '/' || event.target === input || event.ctrlKey || event.metaKey) return
    event.preventDefault()
    input.focus()
  })

  addEventListener('click', (event) => {
    const more = event.target.closest('button.more')
    if (more) {
      const { list, next } = more.dataset
      lengths[list] *= 4
      draw()
      document.getElementById(next)?.focus() // the button has moved far down, or is gone
    }
    const link = event.target.closest('a.filter')
    if (link && !event.ctrlKey && !event.metaKey && !event.shiftKey && !event.altKey) {
      event.preventDefault()
      if (link.href !== location.href) history.pushState(null, '', link.href)
      document.getElementById('top').focus({ preventScroll: true })
      followURL()
      scrollTo(0, 0)
    }
  })
}
