package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/mattn/go-isatty"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/capture"
)

type inspectCommand struct {
	File  string      `arg:"" optional:"" help:"A pcap or pcapng file, which may be gzipped. Without it, or with -, standard input."`
	Limit config.Size `placeholder:"SIZE" help:"The topics' limit. By default it is taken from what the capture shows, or assumed."`
	reportFlags
}

func (*inspectCommand) Help() string {
	return `Examples:

  batchfit inspect producer.pcapng --limit 1000012
  tcpdump -i any -s 0 -w - 'tcp port 9092' | batchfit inspect    # Ctrl-C ends it and prints the report`
}

func (c *inspectCommand) Run(ctx context.Context) (err error) {
	const goLimit = 512 << 20 // without it, garbage doubles what a capture with many connections takes
	if os.Getenv("GOMEMLIMIT") == "" {
		debug.SetMemoryLimit(goLimit)
	}
	file := os.Stdin
	if c.File != "" && c.File != "-" {
		if file, err = os.Open(c.File); err != nil {
			return err
		}
		defer file.Close()
	} else if isatty.IsTerminal(file.Fd()) {
		return usageError{fmt.Errorf("give a capture file, or pipe one in from tcpdump -w -")}
	}
	in := &progress{src: file, shown: isatty.IsTerminal(os.Stderr.Fd())}
	// A pipe is read to its end even after Ctrl-C, which ends its writer too.
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
		in.total, in.ctx = info.Size(), ctx
	}
	report, err := capture.Read(in, int(c.Limit))
	if in.shown {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
	if err != nil {
		return fmt.Errorf("%s: %w", file.Name(), err)
	}
	return c.print(&report)
}

// progress draws how much of its source has been read.
type progress struct {
	src         io.Reader
	ctx         context.Context // nil if reading is not to be interrupted
	read, total int64
	shown       bool
	drawnAt     time.Time
}

func (p *progress) Read(into []byte) (int, error) {
	if p.ctx != nil && p.ctx.Err() != nil {
		return 0, p.ctx.Err()
	}
	n, err := p.src.Read(into)
	if p.read += int64(n); p.shown && time.Since(p.drawnAt) > 100*time.Millisecond {
		const width = 40
		bar := ""
		if p.drawnAt = time.Now(); p.total > 0 {
			done := int(width * min(p.read, p.total) / p.total)
			bar = "[" + strings.Repeat("#", done) + strings.Repeat(".", width-done) + "] "
		}
		fmt.Fprintf(os.Stderr, "\r\x1b[K%s%s read", bar, humanize.Bytes(uint64(p.read)))
	}
	return n, err
}
