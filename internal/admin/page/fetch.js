// Fetches the report.

const patienceMillis = 4000

// fetchReport gives up when nothing has arrived for patienceMillis: a hung proxy still accepts connections, while a large
// report on a slow link may rightly take longer in all. Its errors are worded for the reader.
export async function fetchReport() {
  const request = new AbortController()
  let timer, response, text = ''
  const waitAgain = () => {
    clearTimeout(timer)
    timer = setTimeout(() => request.abort(), patienceMillis)
  }
  try {
    waitAgain()
    response = await fetch('api/v1/report', { signal: request.signal })
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader()
    for (let part = await reader.read(); !part.done; part = await reader.read()) {
      text += part.value
      waitAgain()
    }
  } catch {
    throw new Error('The proxy does not respond')
  } finally {
    clearTimeout(timer)
  }
  if (!response.ok) throw new Error(`The report fails with HTTP ${response.status}`)
  try {
    return JSON.parse(text)
  } catch {
    throw new Error('The response is not a report')
  }
}
