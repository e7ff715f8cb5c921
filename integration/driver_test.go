//go:build integration

package integration

import (
	"bufio"
	"encoding/base64"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/realkafka"
)

// A driver is a small program around a real client, under clients/. A producing one takes the bootstrap address,
// the topic, the codec and settings as name=value. It sends each line of its input to partition 0, and prints
// "ok ID" or "error ID CAUSE" for each, where ID is the line's first eight characters.
type driver struct {
	t      *testing.T
	cmd    *exec.Cmd
	in     io.WriteCloser
	exited chan struct{}
	stderr tail

	mu  sync.Mutex // guards out
	out []string
}

// tail keeps the end of what is written to it.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (w *tail) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.text = append(w.text[max(len(w.text)-3000, 0):], p...)
	return len(p), nil
}

func (w *tail) String() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return string(w.text)
}

func startDriver(t *testing.T, command []string, args ...string) *driver {
	t.Helper()
	d := &driver{t: t, cmd: realkafka.Command(command[0], slices.Concat(command[1:], args)...), exited: make(chan struct{})}
	d.cmd.Stderr = &d.stderr
	var err error
	d.in, err = d.cmd.StdinPipe()
	k.Must(t, err)
	stdout, err := d.cmd.StdoutPipe()
	k.Must(t, err)
	k.Must(t, d.cmd.Start())
	go func() {
		defer close(d.exited)
		lines := bufio.NewScanner(stdout)
		for lines.Buffer(nil, 256<<20); lines.Scan(); {
			d.mu.Lock()
			d.out = append(d.out, lines.Text())
			d.mu.Unlock()
		}
		_ = d.cmd.Wait()
	}()
	t.Cleanup(func() {
		d.kill()
		if t.Failed() {
			errs := d.printed("error")
			t.Logf("the client's first errors: %q\nits last log lines:\n%s", errs[:min(len(errs), 3)], d.stderr.String())
		}
	})
	return d
}

func (d *driver) kill() {
	_ = d.cmd.Process.Kill()
	<-d.exited
}

func (d *driver) send(lines ...[]byte) *driver {
	for _, line := range lines {
		if _, err := d.in.Write(append(slices.Clip(line), '\n')); err != nil {
			break // the client has ended; what it printed says why
		}
	}
	return d
}

// call has the Java driver call methods of its producer.
func (d *driver) call(methods ...string) *driver {
	for _, method := range methods {
		d.send([]byte("!" + method))
	}
	return d
}

// finish ends the input and waits for the client to end.
func (d *driver) finish() *driver {
	d.t.Helper()
	_ = d.in.Close()
	select {
	case <-d.exited:
	case <-time.After(3 * time.Minute):
		d.t.Fatal("the client did not end")
	}
	return d
}

// printed returns the rest of each output line that starts with a word.
func (d *driver) printed(word string) []string {
	d.mu.Lock()
	defer d.mu.Unlock()
	var found []string
	for _, line := range d.out {
		if rest, ok := strings.CutPrefix(line, word+" "); ok {
			found = append(found, rest)
		}
	}
	return found
}

// consumed returns the values that a consuming driver has printed.
func (d *driver) consumed() (values [][]byte) {
	for _, value := range d.printed("record") {
		values = append(values, []byte(value))
	}
	return values
}

func (d *driver) linesPrinted() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.out)
}

// wantAcknowledged waits for the client to end, and fails unless it reported n records stored and no error.
func (d *driver) wantAcknowledged(n int) {
	d.t.Helper()
	d.finish()
	k.Equal(d.t, "errors", len(d.printed("error"))+len(d.printed("failed")), 0)
	k.Equal(d.t, "acknowledged", len(d.printed("ok")), n)
}

// sends returns how many records the Java producer has sent, resends included.
func (d *driver) sends() int {
	d.t.Helper()
	const metric = "record-send-total"
	before := len(d.printed(metric))
	d.call("count=" + metric)
	k.Eventually(d.t, "the producer reports", func() bool { return len(d.printed(metric)) > before })
	n, err := strconv.Atoi(d.printed(metric)[before])
	k.Must(d.t, err)
	return n
}

// line returns a line of noise that starts with its number.
func line(number, size int) []byte {
	noise := base64.StdEncoding.EncodeToString(k.Noise(uint64(number), 1, size)[0].Value)
	return fmt.Appendf(nil, "%08d%s", number, noise)[:size]
}

func lines(first, n, size int) [][]byte {
	all := make([][]byte, n)
	for i := range all {
		all[i] = line(first+i, size)
	}
	return all
}
