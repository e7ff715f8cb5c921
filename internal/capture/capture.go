// Package capture reads Kafka's traffic from a packet capture, and gives the report that a proxy in its path would.
package capture

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
	"github.com/gopacket/gopacket/reassembly"
	"github.com/klauspost/compress/gzip"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/internal/limits"
	"github.com/batchfit/batchfit/internal/observe"
)

const (
	maxPacketBytes = 1 << 20
	// A missing segment is waited for this long, and for this many pages of 1900 bytes.
	gapPatience                     = 5 * time.Second
	maxPagesPerConnection, maxPages = 8 << 10, 32 << 10
	// A connection is forgotten after idleAfter. Above maxConnections, the quietest are forgotten at once.
	idleAfter      = 15 * time.Minute
	maxConnections = 20_000
)

// reader holds the state of one capture.
type reader struct {
	engine *diagnosis.Engine
	topics *limits.Table
	// limit is the user's, or 0.
	limit int
	// start is the clock that the limits are given, so that nothing which the capture showed expires.
	start, now time.Time
	// open counts the connections being followed, and buffered the memory of what they have left unfinished.
	open, buffered int
	closings       observe.Closings
	// closedOn is the latest client on whose request a broker closed the connection.
	closedOn observe.Client
	// largestResponded is the largest Produce request that got a response. Unlike a proxy, a capture is too short to
	// see a broker's limit lowered.
	largestResponded int
	cluster          cluster
	unread
}

// Read reads a pcap or pcapng capture, which may be gzipped. A limit other than 0 is that of every topic. It fails
// if src is no capture, or has no request that can be read; what else it cannot read is in the report's notes.
func Read(src io.Reader, limit int) (diagnosis.Report, error) {
	next, err := openPackets(src)
	if err != nil {
		return diagnosis.Report{}, err
	}
	r := &reader{engine: diagnosis.New(), topics: limits.NewTable(), limit: limit}
	assembler := reassembly.NewAssembler(reassembly.NewStreamPool(r))
	assembler.MaxBufferedPagesPerConnection, assembler.MaxBufferedPagesTotal = maxPagesPerConnection, maxPages
	decoder := newDecoder()
	var flushedAt, thinnedAt time.Time
	for {
		p, err := next()
		if err != nil {
			r.ended(err)
			break
		}
		if r.packets++; r.start.IsZero() {
			r.start = p.Timestamp
		}
		r.now = p.Timestamp
		if network, ok := decoder.decode(p, &r.unread); ok {
			assembler.AssembleWithContext(network, &decoder.tcp, p)
		}
		if r.now.Sub(flushedAt).Abs() > time.Second {
			assembler.FlushWithOptions(reassembly.FlushOptions{T: r.now.Add(-gapPatience), TC: r.now.Add(-idleAfter)})
			flushedAt = r.now
		}
		if r.open > maxConnections {
			r.thin(assembler, cmp.Or(thinnedAt, r.start))
			thinnedAt = r.now
		}
	}
	assembler.FlushAll()
	if r.kafkaConnections == 0 {
		return diagnosis.Report{}, errors.New(strings.Join(append([]string{"nothing of it could be read."}, r.notes()...), " "))
	}
	if size, closings := r.closings.TooLarge(); closings > 0 {
		r.engine.RequestsRejected(r.closedOn, closings, size, r.now)
	}
	report := r.engine.Report(r.now)
	report.Notes = append(report.Notes, r.notes()...)
	return report, nil
}

// thin forgets the connections that have been quiet for longest, until a quarter of the places are free.
func (r *reader) thin(assembler *reassembly.Assembler, lastThinned time.Time) {
	before := r.open
	for quiet := r.now.Sub(lastThinned).Abs(); r.open > maxConnections*3/4; quiet /= 2 {
		if quiet < time.Microsecond {
			assembler.FlushAll()
			break
		}
		assembler.FlushCloseOlderThan(r.now.Add(-quiet))
	}
	r.forgotten += before - r.open
}

// packet lasts until the next is read.
type packet struct {
	gopacket.CaptureInfo
	data []byte
	link layers.LinkType
}

func (p *packet) GetCaptureInfo() gopacket.CaptureInfo { return p.CaptureInfo }

func openPackets(src io.Reader) (next func() (*packet, error), err error) {
	in := bufio.NewReaderSize(src, 1<<20)
	if magic, _ := in.Peek(2); string(magic) == "\x1f\x8b" {
		unzipped, err := gzip.NewReader(in)
		if err != nil {
			return nil, fmt.Errorf("its gzip header is damaged: %w", err)
		}
		in = bufio.NewReaderSize(unzipped, 1<<20)
	}
	magic, err := in.Peek(4)
	switch {
	case len(magic) == 0 && errors.Is(err, io.EOF):
		return nil, errors.New("it is empty")
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	case string(magic) == "\n\r\r\n":
		return openPcapng(in)
	}
	return openPcap(in)
}

// openPcap reads the packets itself. Some writers capture more than the snap length, or than a packet's original length;
// tshark reads those, and pcapgo does not.
func openPcap(in *bufio.Reader) (next func() (*packet, error), err error) {
	const fileHeaderBytes, packetHeaderBytes = 24, 16
	header, _ := in.Peek(fileHeaderBytes)
	file, err := pcapgo.NewReader(bytes.NewReader(header))
	if err != nil {
		return nil, errors.New("it is not a pcap or pcapng capture; tcpdump writes one with -w")
	}
	order := map[bool]binary.ByteOrder{true: binary.BigEndian, false: binary.LittleEndian}[header[0] == 0xa1]
	tick := time.Microsecond
	if order.Uint32(header) == 0xa1b23c4d {
		tick = time.Nanosecond
	}
	_, _ = in.Discard(fileHeaderBytes)
	var data []byte
	return func() (*packet, error) {
		var head [packetHeaderBytes]byte
		if _, err := io.ReadFull(in, head[:]); err != nil {
			return nil, err
		}
		captured := order.Uint32(head[8:])
		if captured > maxPacketBytes {
			return nil, fmt.Errorf("a packet claims %d bytes", captured)
		}
		data = slices.Grow(data[:0], int(captured))[:captured]
		if _, err := io.ReadFull(in, data); errors.Is(err, io.EOF) {
			return nil, errCutOff
		} else if err != nil {
			return nil, err
		}
		at := time.Unix(int64(order.Uint32(head[:])), int64(order.Uint32(head[4:]))*int64(tick)).UTC()
		return &packet{gopacket.CaptureInfo{Timestamp: at, CaptureLength: len(data), Length: int(order.Uint32(head[12:]))}, data, file.LinkType()}, nil
	}, nil
}

// openPcapng guards against the reader's panics on damaged blocks.
func openPcapng(in *bufio.Reader) (next func() (*packet, error), err error) {
	guard := func(err *error) {
		if cause := recover(); cause != nil {
			*err = fmt.Errorf("a pcapng block is damaged: %v", cause)
		}
	}
	defer guard(&err)
	file, err := pcapgo.NewNgReader(&blockChecker{in: in}, pcapgo.NgReaderOptions{WantMixedLinkType: true, SkipUnknownVersion: true})
	if err != nil {
		return nil, fmt.Errorf("its pcapng header is damaged: %w", err)
	}
	return func() (p *packet, err error) {
		defer guard(&err)
		data, info, err := file.ZeroCopyReadPacketData()
		if err != nil {
			return nil, err
		}
		link, _ := info.AncillaryData[0].(layers.LinkType)
		info.AncillaryData = nil
		return &packet{info, data, link}, nil
	}, nil
}

// blockChecker passes on only whole pcapng blocks with sound lengths, as pcapgo allocates what a block claims and
// takes some cut-off files for complete.
type blockChecker struct {
	in    *bufio.Reader
	order binary.ByteOrder
	left  int
}

func (c *blockChecker) Read(p []byte) (int, error) {
	if c.left == 0 {
		if err := c.check(); err != nil {
			return 0, err
		}
	}
	n, err := c.in.Read(p[:min(len(p), c.left)])
	c.left -= n
	return n, err
}

func (c *blockChecker) check() error {
	const iface, oldPacket, simplePacket, secrets, enhancedPacket = 1, 2, 3, 10, 6
	block, err := c.in.Peek(12)
	if err == nil {
		if string(block[:4]) == "\n\r\r\n" {
			c.order = map[bool]binary.ByteOrder{true: binary.BigEndian, false: binary.LittleEndian}[block[8] == 0x1a]
		}
		if c.left = int(c.order.Uint32(block[4:])); c.left < 12 || c.left > maxPacketBytes {
			return fmt.Errorf("a pcapng block claims %d bytes", c.left)
		}
		block, err = c.in.Peek(c.left)
	}
	if len(block) > 0 && errors.Is(err, io.EOF) {
		return errCutOff
	} else if err != nil {
		return err
	}
	lengthAt := map[uint32]int{oldPacket: 20, enhancedPacket: 20, secrets: 12, iface: 12, simplePacket: 8}[c.order.Uint32(block)]
	if lengthAt > 0 && (len(block) < lengthAt+4 || c.order.Uint32(block[lengthAt:]) > maxPacketBytes) {
		if c.order.Uint32(block) != iface || len(block) < lengthAt+4 {
			return errors.New("a pcapng block's lengths disagree")
		}
		c.order.PutUint32(block[lengthAt:], maxPacketBytes) // a snap length that means "everything"
	}
	return nil
}
