package capture_test

import (
	"bytes"
	"encoding/binary"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

// segment is one TCP segment of a made-up connection. Nothing is ever sent.
type segment struct {
	layers.TCP
	fromClient bool
	data       []byte
}

// wire builds a connection's segments.
type wire struct {
	segments      []segment
	port          layers.TCPPort
	sequence      map[bool]uint32
	correlationID int32
}

func newWire(port layers.TCPPort) *wire {
	w := &wire{port: port, sequence: map[bool]uint32{true: 1<<32 - 20_000, false: 7}} // the client's wraps
	for _, fromClient := range []bool{true, false} {
		w.add(fromClient, layers.TCP{SYN: true, ACK: !fromClient}, nil)
		w.sequence[fromClient]++
	}
	return w
}

func (w *wire) add(fromClient bool, tcp layers.TCP, data []byte) {
	tcp.Seq, tcp.SrcPort, tcp.DstPort = w.sequence[fromClient], 4711, w.port
	if fromClient {
		tcp.SrcPort, tcp.DstPort = tcp.DstPort, tcp.SrcPort
	}
	w.segments = append(w.segments, segment{tcp, fromClient, data})
	w.sequence[fromClient] += uint32(len(data))
}

func (w *wire) write(fromClient bool, data []byte) {
	for chunk := range slices.Chunk(data, 1400) {
		w.add(fromClient, layers.TCP{ACK: true}, chunk)
	}
}

func (w *wire) frame(req kmsg.Request) []byte {
	w.correlationID++
	return kmsg.NewRequestFormatter(kmsg.FormatterClientID("producer-1")).AppendRequest(nil, req, w.correlationID)
}

func (w *wire) exchange(req kmsg.Request, resp kmsg.Response) {
	w.write(true, w.frame(req))
	resp.SetVersion(req.GetVersion())
	w.write(false, k.ResponseFrame(w.correlationID, resp))
}

func (w *wire) produce(records int, code int16) {
	w.exchange(k.Produce("span", k.Uncompressed(k.Noise(uint64(w.correlationID), records, 1000))),
		&kmsg.ProduceResponse{Topics: []kmsg.ProduceResponseTopic{{Topic: "span", Partitions: []k.Response{{ErrorCode: code}}}}})
}

// format is how the segments are written to a file.
type format struct {
	link             layers.LinkType
	vlan, ipv6, next bool // next is pcapng
	snap             int
	// understated is taken off each packet's original length.
	understated int
}

func (f format) packet(t testing.TB, s segment) []byte {
	var ip gopacket.SerializableLayer = &layers.IPv4{Version: 4, TTL: 1, Protocol: layers.IPProtocolTCP, SrcIP: net.IP{127, 0, 0, 1}, DstIP: net.IP{127, 0, 0, 1}}
	kind, family := []byte{8, 0}, uint32(2)
	if f.ipv6 {
		ip, kind, family = &layers.IPv6{Version: 6, NextHeader: layers.IPProtocolTCP, SrcIP: net.IPv6loopback, DstIP: net.IPv6loopback}, []byte{0x86, 0xdd}, 30
	}
	out := gopacket.NewSerializeBuffer()
	k.Must(t, gopacket.SerializeLayers(out, gopacket.SerializeOptions{FixLengths: true}, ip, &s.TCP, gopacket.Payload(s.data)))
	if f.vlan {
		kind = append([]byte{0x81, 0, 0, 5}, kind...)
	}
	return append(map[layers.LinkType][]byte{
		layers.LinkTypeEthernet:  append(make([]byte, 12), kind...),
		layers.LinkTypeLinuxSLL:  append(make([]byte, 14), kind...),
		layers.LinkTypeLinuxSLL2: append(kind, make([]byte, 18)...),
		layers.LinkTypeNull:      binary.LittleEndian.AppendUint32(nil, family),
	}[f.link], out.Bytes()...)
}

func (f format) file(t testing.TB, segments []segment) []byte {
	var file bytes.Buffer
	var write func(gopacket.CaptureInfo, []byte) error
	flush := func() error { return nil }
	if f.next {
		w, err := pcapgo.NewNgWriter(&file, f.link)
		k.Must(t, err)
		write, flush = w.WritePacket, w.Flush
	} else {
		w := pcapgo.NewWriter(&file)
		k.Must(t, w.WriteFileHeader(65535, f.link))
		write = w.WritePacket
	}
	k.Must(t, flush())
	for i, s := range segments {
		data := f.packet(t, s)
		info := gopacket.CaptureInfo{Timestamp: time.Unix(1_700_000_000, int64(i)*1000), Length: len(data), CaptureLength: len(data)}
		if f.snap > 0 {
			info.CaptureLength = min(len(data), f.snap)
		}
		start := file.Len()
		k.Must(t, write(info, data[:info.CaptureLength]))
		k.Must(t, flush())
		if f.understated > 0 { // pcapgo writes no such packet
			lengthAt := map[bool]int{false: 12, true: 24}[f.next]
			binary.LittleEndian.PutUint32(file.Bytes()[start+lengthAt:], uint32(len(data)-f.understated))
		}
	}
	return file.Bytes()
}
