// Builds elements, and changes the page to match them. Names are users' text, so strings only ever become text nodes.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value)
  node.append(...children.flat(Infinity).filter(Boolean))
  return node
}

// html takes a class name or attributes. Children may be nested in arrays, and falsy ones are left out.
export function html(tag, attributes, ...children) {
  if (typeof attributes === 'string') attributes = attributes ? { class: attributes } : {}
  return fill(document.createElement(tag), attributes, children)
}

export const svg = (tag, attributes, ...children) => fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children)

// inUse reports whether a node holds the focus or an end of the selection.
export function inUse(node) {
  const { anchorNode, focusNode, isCollapsed } = getSelection()
  return [document.activeElement, ...(isCollapsed ? [] : [anchorNode, focusNode])].some((held) => node?.contains(held))
}

// Siblings with equal keys are paired in order. A class after the first may change without the element being replaced.
const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || node.classList?.[0] || ''}`

// patch gives parent the wanted children, and keeps each node that it can, with its focus, scroll position and selection.
export function patch(parent, wanted) {
  const spare = new Map()
  for (const node of parent.childNodes) {
    const key = keyOf(node)
    if (!spare.has(key)) spare.set(key, [])
    spare.get(key).push(node)
  }
  const children = wanted.filter(Boolean).map((fresh) => {
    const old = spare.get(keyOf(fresh))?.shift()
    if (old && !old.isEqualNode(fresh)) update(old, fresh)
    return old ?? fresh
  })
  for (const node of [...spare.values()].flat()) node.remove()

  // Moving a node drops its focus and selection, so one that is in use stays, and the others move around it.
  let next = parent.firstChild
  for (const node of children) {
    const stays = node === next || (next && inUse(node) && next.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING)
    if (stays) next = node.nextSibling
    else parent.insertBefore(node, next)
  }
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) return updateText(old, fresh.data)
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== 'open') old.removeAttribute(name) // the reader opens and closes details
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value)
  }
  patch(old, [...fresh.childNodes])
}

// updateText replaces only the words that differ, so that a selection survives a count that changes in the same sentence.
function updateText(node, text) {
  let [before, after] = [node.data, text].map((words) => words.split(/(\s+)/))
  let offset = 0
  while (before.length && after.length && before.at(-1) === after.at(-1)) {
    before.pop()
    after.pop()
  }
  while (before.length && after.length && before[0] === after[0]) {
    offset += before.shift().length
    after.shift()
  }
  if (before.length !== after.length) [before, after] = [[before.join('')], [after.join('')]]
  after.forEach((word, i) => {
    if (word !== before[i]) node.replaceData(offset, before[i].length, word)
    offset += word.length
  })
}
