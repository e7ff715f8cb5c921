// Puts numbers, sizes and times in words.

const whole = new Intl.NumberFormat('en', { maximumFractionDigits: 0 })
const tenths = new Intl.NumberFormat('en', { maximumFractionDigits: 1 })

export const number = (n) => (n < 100 ? tenths : whole).format(n)
export const count = (n, one, many = `${one}s`) => `${number(n)} ${n === 1 ? one : many}`
export const batches = (n) => count(n, 'batch', 'batches')
export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1)

// size uses decimal units, as the flags and the findings do.
export function size(bytes) {
  const units = ['B', 'kB', 'MB', 'GB', 'TB', 'PB']
  let unit = 0
  for (; bytes >= 999.5 && unit < units.length - 1; unit++) bytes /= 1000
  return `${bytes.toFixed(unit > 0 && bytes < 9.95 ? 1 : 0)}\u00a0${units[unit]}`
}

// share rounds away from 100%, so that a batch one byte over the limit does not look as if it fits.
function share(bytes, limit) {
  const percent = (bytes > limit ? Math.ceil : Math.floor)((100 * bytes) / limit)
  return percent < 1 ? 'under 1%' : `${number(percent)}%`
}

export const sizeAgainst = (bytes, limit) => size(bytes) + (limit > 0 ? ` (${share(bytes, limit)} of limit)` : '')

export function duration(seconds) {
  if (seconds < 60) return `${Math.max(Math.floor(seconds), 0)}\u00a0s`
  if (seconds < 2 * 3600) return `${Math.floor(seconds / 60)}\u00a0min`
  if (seconds < 2 * 86400) return `${Math.floor(seconds / 3600)}\u00a0h`
  return `${Math.floor(seconds / 86400)}\u00a0days`
}

// Ages are measured on the proxy's clock, as the browser's may be wrong.
let skew = 0
export const now = () => Date.now() + skew

export function setClock(time) {
  skew = new Date(time) - Date.now() || 0
}

export const age = (time) => duration((now() - new Date(time)) / 1000)

const timeOfDay = new Intl.DateTimeFormat('en', { timeStyle: 'medium', hourCycle: 'h23' })
const day = new Intl.DateTimeFormat('en', { month: 'short', day: 'numeric' })
export const timeZone = timeOfDay.resolvedOptions().timeZone

// moment leaves out today's date.
export function moment(time) {
  const date = new Date(time)
  return (date.toDateString() === new Date(now()).toDateString() ? '' : `${day.format(date)}, `) + timeOfDay.format(date)
}
