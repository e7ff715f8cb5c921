//go:build integration

package integration

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"image/png"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// The widths of windows, in pixels.
const desktop, phone, smallPhone = 1240, 375, 320

var screenshots = flag.String("screenshots", "", "a directory in which to keep the screenshots of the live page")

// chromium is one headless browser for all tests. It can reach no host but 127.0.0.1.
var chromium = sync.OnceValues(func() (context.Context, error) {
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath("chromium"), chromedp.DisableGPU, chromedp.StartTimeout(2*time.Minute),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"), chromedp.Flag("no-proxy-server", true),
		chromedp.Flag("disable-background-networking", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("disable-sync", true),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-smooth-scrolling", true), chromedp.Flag("disable-lcd-text", true))
	if os.Geteuid() == 0 {
		options = append(options, chromedp.NoSandbox)
	}
	allocator, stop := chromedp.NewExecAllocator(context.Background(), options...)
	browser, closeBrowser := chromedp.NewContext(allocator)
	atExit(func() {
		closeBrowser()
		stop()
	})
	return browser, chromedp.Do(browser)
})

// tab is a page in Chromium. It is driven with real key and mouse events, and fails the test if a script throws or the
// Content-Security-Policy is violated.
type tab struct {
	t   *testing.T
	ctx context.Context
}

// openTab opens a URL in a window of the given width, and waits until the first report is drawn.
func openTab(t *testing.T, url string, width int64) tab {
	t.Helper()
	browser, err := chromium()
	k.Must(t, err)
	ctx, closeTab := chromedp.NewContext(browser)
	b := tab{t, ctx}
	var reading sync.WaitGroup
	messages := chromedp.Console(ctx)
	reading.Go(func() {
		for message, err := range messages {
			if err != nil {
				return
			}
			if message.IsException() || message.Source == "security" {
				t.Errorf("the page's console says: %s", message)
			}
		}
	})
	t.Cleanup(func() {
		if t.Failed() {
			text, _ := chromedp.Run(ctx, chromedp.Evaluate[string](`location.href + '\n' + document.body.innerText.slice(0, 3000)`))
			t.Logf("the page at the end: %s", text)
		}
		closeTab()
		reading.Wait()
	})
	_, err = chromedp.Call(ctx, emulation.SetFocusEmulationEnabled, emulation.SetFocusEmulationEnabledParams{Enabled: true})
	k.Must(t, err)
	b.resize(width, 800)
	b.load(url)
	return b
}

func (b tab) do(actions ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, k.Patience)
	defer cancel()
	k.Must(b.t, chromedp.Do(ctx, actions...))
}

// load loads a URL afresh, even if only its fragment is new.
func (b tab) load(url string) {
	b.t.Helper()
	b.do(chromedp.Navigate("about:blank"), chromedp.Navigate(url))
	b.await(`document.querySelector('#findings')`)
}

func (b tab) resize(width, height int64) {
	b.t.Helper()
	b.do(chromedp.EmulateViewport(width, height))
}

// prefer sets the colour scheme to "light" or "dark".
func (b tab) prefer(scheme string) {
	b.t.Helper()
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	k.Must(b.t, err)
}

func evaluate[T string | bool | []float64](b tab, expression string) T {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, k.Patience)
	defer cancel()
	result, err := chromedp.Run(ctx, chromedp.Evaluate[T](expression))
	if err != nil {
		b.t.Fatalf("%s: %v", expression, err)
	}
	return result
}

// value returns a JavaScript expression's value as a string.
func (b tab) value(expression string) string {
	b.t.Helper()
	return evaluate[string](b, "String("+expression+")")
}

func (b tab) await(condition string) {
	b.t.Helper()
	k.Eventually(b.t, condition, func() bool { return evaluate[bool](b, "Boolean("+condition+")") })
}

func element(selector string) string { return fmt.Sprintf("document.querySelector(%q)", selector) }

// text returns the visible text of the elements that match, with " | " between them and single spaces within.
func (b tab) text(selector string) string {
	b.t.Helper()
	return b.value(fmt.Sprintf(`[...document.querySelectorAll(%q)].map((e) => e.innerText.replace(/\s+/g, ' ').trim()).join(' | ')`, selector))
}

func (b tab) awaitText(selector string, parts ...string) {
	b.t.Helper()
	for _, part := range parts {
		k.Eventually(b.t, fmt.Sprintf("%s says %q", selector, part), func() bool { return strings.Contains(b.text(selector), part) })
	}
}

func (b tab) wantNoText(selector string, parts ...string) {
	b.t.Helper()
	text := b.text(selector)
	for _, part := range parts {
		if strings.Contains(text, part) {
			b.t.Errorf("%s says %q", selector, part)
		}
	}
}

func (b tab) count(selector string) int {
	b.t.Helper()
	return int(evaluate[[]float64](b, fmt.Sprintf("[document.querySelectorAll(%q).length]", selector))[0])
}

func (b tab) style(selector, property string) string {
	b.t.Helper()
	return b.value("getComputedStyle(" + element(selector) + ")." + property)
}

// isInView reports whether an element's top is in the window, and not under the status bar.
func (b tab) isInView(selector string) bool {
	b.t.Helper()
	return evaluate[bool](b, `((e, box = e.getBoundingClientRect()) => e.contains(document.elementFromPoint(box.x + box.width / 2, box.y + 4)))(`+element(selector)+`)`)
}

// press scrolls to an element and holds the mouse button down on it, until release is called.
func (b tab) press(selector string) (release func()) {
	b.t.Helper()
	at := evaluate[[]float64](b, `((e) => {
		e.scrollIntoView({ block: 'nearest', inline: 'nearest' })
		const [box] = e.getClientRects()
		return [box.x + box.width / 2, box.y + box.height / 2]
	})(`+element(selector)+`)`)
	mouse := func(event input.DispatchMouseEventType) {
		b.t.Helper()
		b.do(chromedp.MouseEvent(event, at[0], at[1], chromedp.ButtonLeft, chromedp.ClickCount(1)))
	}
	mouse(chromedp.MousePressed)
	return func() { mouse(chromedp.MouseReleased) }
}

func (b tab) click(selector string) {
	b.t.Helper()
	b.press(selector)()
}

func (b tab) selectText(selector, text string) {
	b.t.Helper()
	b.value(fmt.Sprintf(`((e, text) => {
		const node = [...e.childNodes].find((n) => n.data?.includes(text)), at = node.data.indexOf(text)
		getSelection().setBaseAndExtent(node, at, node, at + text.length)
	})(%s, %q)`, element(selector), text))
}

// typeKeys sends each character with its keydown event, as a keyboard does. chromedp.KeyEvent sends it apart, so that
// preventDefault does not hold it back.
func (b tab) typeKeys(keys string) {
	b.t.Helper()
	for _, key := range keys {
		events := kb.Encode(key)
		down, up := *events[0], *events[len(events)-1]
		down.Text = events[1].Text
		for _, event := range []input.DispatchKeyEventParams{down, up} {
			_, err := chromedp.Call(b.ctx, input.DispatchKeyEvent, event)
			k.Must(b.t, err)
		}
	}
}

func (b tab) paste(text string) {
	b.t.Helper()
	_, err := chromedp.Call(b.ctx, input.InsertText, input.InsertTextParams{Text: text})
	k.Must(b.t, err)
}

// screenshot keeps a picture of the window, if -screenshots names a directory.
func (b tab) screenshot(name string) {
	b.t.Helper()
	if *screenshots == "" {
		return
	}
	captured, err := chromedp.Run(b.ctx, chromedp.CaptureScreenshot())
	k.Must(b.t, err)
	picture, err := png.Decode(bytes.NewReader(captured))
	k.Must(b.t, err)
	var file bytes.Buffer
	k.Must(b.t, (&png.Encoder{CompressionLevel: png.BestCompression}).Encode(&file, picture))
	k.Must(b.t, os.WriteFile(filepath.Join(*screenshots, name+".png"), file.Bytes(), 0o644))
}

// fullScreenshot is screenshot in a window that is as tall as the page.
func (b tab) fullScreenshot(name string, width int64) {
	b.t.Helper()
	if *screenshots != "" {
		b.resize(width, 800)
		b.resize(width, int64(evaluate[[]float64](b, "[document.body.scrollHeight]")[0]))
		b.screenshot(name)
	}
}

// brokenWords lists the runs of letters and digits that lie on more than one line.
const brokenWords = `(() => {
	const broken = [], range = new Range(), walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT)
	while (walker.nextNode()) {
		for (const { 0: word, index } of walker.currentNode.data.matchAll(/[a-z0-9]+/gi)) {
			range.setStart(walker.currentNode, index)
			range.setEnd(walker.currentNode, index + word.length)
			if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word)
		}
	}
	return broken
})()`

// faintText lists the text whose contrast is below 4.5, which is WCAG's level AA.
const faintText = `(() => {
	const canvas = new OffscreenCanvas(1, 1).getContext('2d', { willReadFrequently: true })
	const luminance = (colour) => {
		canvas.fillStyle = colour
		canvas.fillRect(0, 0, 1, 1)
		const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => (c <= 10 ? c / 3294 : ((c / 255 + 0.055) / 1.055) ** 2.4))
		return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05
	}
	const behind = (e, colour = getComputedStyle(e).backgroundColor) => (colour === 'rgba(0, 0, 0, 0)' ? behind(e.parentElement) : colour)
	return [...document.querySelectorAll('body *')].filter((e) => [...e.childNodes].some((n) => n.data?.trim())).filter((e) => {
		const ratio = luminance(getComputedStyle(e).color) / luminance(behind(e))
		return Math.max(ratio, 1 / ratio) < 4.5
	}).map((e) => e.textContent)
})()`

// wantToFit checks the whole page, with every details element open, at each width and in both colour schemes.
func (b tab) wantToFit(name string) {
	b.t.Helper()
	b.value("document.querySelectorAll('details').forEach((e) => (e.open = true))")
	for _, width := range []int64{desktop, phone, smallPhone} {
		b.resize(width, 800)
		k.Equal(b.t, fmt.Sprint("words broken at ", width), b.value(brokenWords), "")
		k.Equal(b.t, fmt.Sprint("sideways scroll at ", width), b.value("document.documentElement.scrollWidth - document.documentElement.clientWidth"), "0")
		k.Equal(b.t, "links land below the status bar", b.value("parseInt(getComputedStyle(document.documentElement).scrollPaddingTop) >= "+element("header")+".offsetHeight"), "true")
		b.fullScreenshot(fmt.Sprint(name, "-", width), width)
	}
	for _, scheme := range []string{"light", "dark"} {
		b.prefer(scheme)
		k.Equal(b.t, "faint text in "+scheme, b.value(faintText), "")
	}
	b.fullScreenshot(name+"-dark", desktop)
}
