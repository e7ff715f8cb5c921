//go:build linux && !race

package main

import (
	"bufio"
	"cmp"
	"crypto/tls"
	"encoding/binary"
	"flag"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/footprint"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/loadtest"
)

// These tests run the real binary, and read its resident memory from the system. -v prints each peak.

var allScenes = flag.Bool("all-scenes", false, "run every scene of TestResidentMemory, under both settings")

func build(t testing.TB) []string {
	binary := filepath.Join(t.TempDir(), "batchfit")
	if out, err := exec.Command("go", "build", "-ldflags=-s -w", "-o", binary, ".").CombinedOutput(); err != nil {
		t.Fatalf("building batchfit: %v\n%s", err, out)
	}
	info, err := os.Stat(binary)
	k.Must(t, err)
	k.Equal(t, "the binary is within its part of the bound", info.Size() <= footprint.Program, true)
	return []string{binary}
}

func bothSettings(t testing.TB) []loadtest.Settings {
	return []loadtest.Settings{loadtest.Sidecar(t, "../.."), loadtest.Defaults}
}

func produceFrame(topic string, batch k.Batch) []byte {
	return loadtest.Frame("heavy", k.Produce(topic, batch))
}

// noise returns a request of so many megabytes that do not compress.
func noise(topic string, megabytes int) []byte {
	return produceFrame(topic, k.Uncompressed(k.Noise(1, 1000*megabytes, 990)))
}

var gzipOf60MB = sync.OnceValue(func() []byte {
	return produceFrame("events", k.Batch{Magic: 2, Codec: k.Gzip, Records: loadtest.Text(60_000)})
})

var tinyRecords = sync.OnceValue(func() []byte { return produceFrame("events", k.Uncompressed(make([]k.Record, 2_000_000))) })

func wideRequest() []byte {
	return loadtest.Frame("wide", k.Produce("events", slices.Repeat([]k.Batch{k.Uncompressed(k.Noise(1, 1, 10))}, 10_000)...))
}

type scene struct {
	*testing.T
	sink     *loadtest.Sink
	settings loadtest.Settings
	*loadtest.Proxy
}

func (s scene) crowd(n int, frame []byte) (wait func()) {
	return loadtest.Crowd(s.T, s.Address, n, frame)
}
func (s scene) wantRecords(n int) { k.Equal(s.T, "records accepted", int(s.sink.Records.Load()), n) }

func (s scene) wantPeakUnder(mebibytes int) {
	k.Equal(s.T, fmt.Sprint("the peak is under ", mebibytes, " MiB"), s.Peak() < mebibytes<<20, true)
}

// fillStatistics has more clients write to more topics than the proxy follows, all with the longest names.
func (s scene) fillStatistics(topics int) {
	client, batch := k.Dial(s.T, s.Address), k.Uncompressed(k.Noise(1, 1, 10)).Encode()
	defer client.Close()
	for i := range topics / 5 {
		req := &kmsg.ProduceRequest{Version: 7, Acks: -1, TimeoutMillis: 30_000}
		for j := range 5 {
			req.Topics = append(req.Topics, kmsg.ProduceRequestTopic{Topic: fmt.Sprintf("%0249d", 5*i+j), Partitions: []kmsg.ProduceRequestTopicPartition{{Records: batch}}})
		}
		client.ID = fmt.Sprintf("%0255d", i)
		k.Ask[*kmsg.ProduceResponse](client, req)
	}
}

// wantBusyConnectionsWithin has each connection send a batch, and then hold all that it may when the pools are spent.
func (s scene) wantBusyConnectionsWithin(kibibytes int, secure *tls.Config) {
	const conns, warmUp = 200, 20
	join, req := loadtest.Frame("member", &kmsg.JoinGroupRequest{}), k.Produce("events", k.Uncompressed(k.Noise(1, 100, 1000)))
	before := 0
	for i := range conns {
		if i == warmUp {
			before = s.Peak()
		}
		client := k.Dial(s.T, s.Address)
		if secure != nil {
			client.Conn = tls.Client(client.Conn, secure)
		}
		client.Send(req)
		k.WantCode(s.T, client.Response(), nil)
		client.SendRaw(slices.Concat(slices.Repeat(join, 7), []byte("\x00\x20\x00\x00"), make([]byte, 16_000)))
	}
	k.Eventually(s.T, "all reach the broker", func() bool { return s.sink.Joins.Load() == 7*conns })
	each := (s.Peak() - before) / (conns - warmUp) >> 10
	s.Logf("each connection takes %d KiB", each)
	k.Equal(s.T, fmt.Sprint("that is within ", kibibytes), each <= kibibytes, true)
}

func TestResidentMemory(t *testing.T) {
	t.Parallel()
	binary := build(t)
	identity, err := k.NewIdentity(t.TempDir(), "proxy", "127.0.0.1", nil)
	k.Must(t, err)
	for _, test := range []struct {
		name      string
		flags     []string
		run       func(scene)
		roundTrip time.Duration
		// sidecarLimit, unless 0, takes the place of the shipped one.
		sidecarLimit int
		// long scenes run under the defaults only with -all-scenes, and longest ones under any settings.
		long, longest bool
	}{
		{name: "many clients ask for the Metadata of 10000 topics", run: func(s scene) {
			s.crowd(200, loadtest.Frame("asker", loadtest.AllTopics))()
			s.wantPeakUnder(64)
			resp := k.Ask[*kmsg.MetadataResponse](k.Dial(s.T, s.Address), loadtest.AllTopics)
			k.Equal(s.T, "topics", len(resp.Topics), 10_000)
			k.Equal(s.T, "the broker's own address is given", fmt.Sprint(resp.Brokers[0].Host, ":", resp.Brokers[0].Port) == s.sink.Addr(), false)
		}},
		{name: "large requests of other APIs wait for their responses", run: func(s scene) {
			join := loadtest.Frame("member", &kmsg.JoinGroupRequest{Protocols: []kmsg.JoinGroupRequestProtocol{{Metadata: make([]byte, 7<<20)}}})
			s.crowd(20, slices.Repeat(join, 5))
			k.Eventually(s.T, "all reach the broker", func() bool { return s.sink.Joins.Load() == 100 })
			s.wantPeakUnder(300) // the requests have 700 MiB
		}},
		{name: "gzip batches inflate to 60 MB", run: func(s scene) {
			s.crowd(8, gzipOf60MB())()
			s.wantRecords(8 * 60_000)
		}},
		{name: "many connections have their batches compressed", flags: []string{"--compress", "zstd"}, run: func(s scene) {
			s.crowd(100, produceFrame("events", k.Uncompressed(loadtest.Text(5000))))()
			s.wantRecords(100 * 5000)
			k.Equal(s.T, "none was split", s.Metric("batchfit_pieces_total"), 0)
		}},
		{name: "old message sets are converted on many connections", long: true, flags: []string{"--bridge", "--max-client-request", "4MiB"}, run: func(s scene) {
			s.crowd(50, produceFrame("events", k.Batch{Magic: 1, Codec: k.Snappy, Xerial: true, Records: loadtest.Text(8000)}))()
			s.wantRecords(50 * 8000)
		}},
		{name: "batches have two million tiny records", long: true, run: func(s scene) {
			s.crowd(8, tinyRecords())()
			s.wantRecords(8 * 2_000_000)
		}},
		{name: "requests have 10000 partitions", long: true, run: func(s scene) {
			s.crowd(40, wideRequest())()
			s.wantRecords(40 * 10_000)
		}},
		{name: "large batches are followed at once by tiny records and wide requests", longest: true, roundTrip: 20 * time.Millisecond, run: func(s scene) {
			gzipOf12MB, large, wide := produceFrame("events", k.Batch{Magic: 2, Codec: k.Gzip, Records: loadtest.Text(12_000)}), noise("events", 22), wideRequest()
			inflating, tiny := gzipOf60MB(), tinyRecords()
			s.fillStatistics(500)
			for range 2 {
				for _, wait := range []func(){s.crowd(2, inflating), s.crowd(4, gzipOf12MB), s.crowd(4, large)} {
					wait()
				}
				for _, wait := range []func(){s.crowd(4, tiny), s.crowd(20, wide)} {
					wait()
				}
			}
			k.Equal(s.T, "faults", s.Metric("batchfit_connection_faults_total"), 0)
		}},
		{name: "a hundred producers send 20 MB batches", run: func(s scene) {
			s.crowd(100, noise("events", 20))()
			s.wantRecords(100 * 20_000)
		}},
		{name: "records are offloaded, and consumers get ten thousand stubs each", flags: []string{"--offload", t.TempDir()}, sidecarLimit: 576 << 20, run: func(s scene) {
			s.crowd(20, produceFrame("events", k.Batch{Magic: 2, Codec: k.LZ4, Records: k.Noise(1, 1, 5_000_000)}))()
			s.wantRecords(20)
			// A response goes without its record if that has waited long for memory.
			loadtest.CrowdUntil(s.T, s.Address, 30, loadtest.Frame("consumer", loadtest.FetchTimes(10_000)), 5_000_000)()
			k.Equal(s.T, "each gets a record", s.Metric("batchfit_offload_store_bytes_total") >= (20+30)*5_000_000, true)
			k.Equal(s.T, "faults", s.Metric("batchfit_connection_faults_total"), 0)
		}},
		{name: "a light client is served beside producers that wait on a slow broker", run: func(s scene) {
			loadtest.Flood(s.T, s.Address, 20, noise(loadtest.SlowTopic, 5))
			s.WaitForPressure()
			loadtest.Light(s.T, s.Address, "light", 500)
			k.Contains(s.T, s.Proxy.Output(1<<20), "connections are waiting for memory", `"heaviest_client_id":"heavy"`)
			k.Contains(s.T, s.MustGet("/api/v1/report"), `"kind":"waiting_for_memory"`)
		}},
		{name: "a light client is served beside senders that drip", run: func(s scene) {
			drip(s.T, s.Address, s.settings, 3)
			s.WaitForPressure()
			loadtest.Light(s.T, s.Address, "light", 500)
		}},
		{name: "each connection is in the middle of a request", run: func(s scene) { s.wantBusyConnectionsWithin(80, nil) }},
		{name: "each connection has TLS", long: true, flags: []string{"--tls-cert", identity.CertFile, "--tls-key", identity.KeyFile}, run: func(s scene) {
			secure := identity.Trust()
			secure.ServerName = "127.0.0.1"
			s.wantBusyConnectionsWithin(80+64, secure)
		}},
		{name: "scrapers that never read keep nobody from the metrics or the report", run: func(s scene) {
			s.fillStatistics(2500)
			for i := range 20 {
				hang(s.T, s.Admin, []string{"/metrics", "/api/v1/report"}[i%4/3])
			}
			k.Contains(s.T, s.MustGet("/healthz"), "ok")
			k.Contains(s.T, s.MustGet("/metrics"), "batchfit_batches_total")
			k.Contains(s.T, s.MustGet("/api/v1/report"), `"topics":[{`)
		}},
		{name: "all kinds of traffic come at once", long: true, flags: []string{"--compress", "zstd"}, run: func(s scene) {
			s.fillStatistics(10_000)
			loadtest.Flood(s.T, s.Address, 3, produceFrame(loadtest.SlowTopic, k.Uncompressed(k.Noise(1, 1000, 1000))))
			for _, wait := range []func(){
				s.crowd(4, gzipOf60MB()), s.crowd(6, noise("events", 30)), s.crowd(20, noise("events", 3)),
				s.crowd(200, noise("events", 1)), s.crowd(100, loadtest.Frame("asker", loadtest.AllTopics)),
			} {
				s.MustGet("/api/v1/report")
				s.MustGet("/metrics")
				wait()
			}
			k.Equal(s.T, "faults", s.Metric("batchfit_connection_faults_total"), 0)
		}},
	} {
		for _, settings := range bothSettings(t) {
			if (test.longest || test.long && settings.Limit == 0) && !*allScenes {
				continue
			}
			t.Run(test.name+"/"+settings.Name, func(t *testing.T) {
				if settings.Limit > 0 {
					settings.Limit = cmp.Or(test.sidecarLimit, settings.Limit)
				}
				sink := loadtest.NewSink(t, test.roundTrip)
				p := loadtest.Start(t, binary, settings, sink.Addr(), test.flags...)
				test.run(scene{t, sink, settings, p})
				p.WantWithinBound()
			})
		}
	}

	for _, settings := range bothSettings(t) {
		t.Run("probes and scrapes work when clients have used up the descriptors/"+settings.Name, func(t *testing.T) {
			limited := append([]string{"sh", "-c", `ulimit -n 256 && exec "$@"`, "sh"}, binary...)
			p := loadtest.Start(t, limited, settings, loadtest.NewSink(t, 0).Addr())
			first := k.Dial(t, p.Address)
			for range 300 {
				k.Dial(t, p.Address)
				k.Dial(t, p.Admin)
			}
			k.Eventually(t, "clients are turned away", func() bool { return strings.Contains(p.Output(1<<20), "limit of 256 open files") })
			k.Contains(t, p.MustGet("/healthz")+p.MustGet("/readyz"), "ok\nok")
			k.Contains(t, p.MustGet("/metrics"), "process_open_fds")
			k.WantCode(t, first.Produce("events", k.Uncompressed(k.Noise(1, 2000, 1000))), nil)
			p.WantWithinBound()
		})
	}

	t.Run("the defaults shrink to a container of 128 MiB", func(t *testing.T) {
		small, sink := loadtest.Settings{Limit: 128 << 20}, loadtest.NewSink(t, 0)
		s := scene{t, sink, small, loadtest.Start(t, binary, small, sink.Addr(), "--compress", "zstd")}
		s.fillStatistics(2500)
		for _, wait := range []func(){
			s.crowd(70, noise("events", 2)), s.crowd(50, loadtest.Frame("asker", loadtest.AllTopics)),
			s.crowd(50, produceFrame("events", k.Batch{Magic: 2, Codec: k.Gzip, Records: append(loadtest.Text(3000), k.Noise(1, 1100, 1000)...)})),
		} {
			s.MustGet("/metrics")
			wait()
		}
		s.wantRecords(2500 + 70*2000 + 50*4100)
		s.WantWithinBound()
	})

	t.Run("inspect reads a capture of 500000 connections", func(t *testing.T) {
		const stated = 570 << 20
		inspect := exec.Command(binary[0], "inspect", writeCapture(t, 500_000))
		var out strings.Builder
		inspect.Stdout = &out
		k.Must(t, inspect.Start())
		peak := 0
		for now := 1; now > 0; now = loadtest.PeakOf(inspect.Process.Pid) {
			peak = now
			time.Sleep(2 * time.Millisecond)
		}
		k.Must(t, inspect.Wait())
		k.Contains(t, strings.Join(strings.Fields(out.String()), " "), "500000 batches", "Quiet connections that were forgotten")
		t.Logf("peak RSS %d MiB", peak>>20)
		k.Equal(t, "the peak is known, and within the stated bound", peak > 1 && peak <= stated, true)
	})
}

// drip has clients send 40 MB of a request of 100 MiB and then drip, or 30 MB of 31 MiB where that is about the guard.
func drip(t testing.TB, address string, settings loadtest.Settings, clients int) {
	length, first := 100<<20, 40_000_000
	if settings.Limit > 0 {
		length, first = 31<<20, 30_000_000
	}
	frame := make([]byte, 4+length)
	binary.BigEndian.PutUint32(frame, uint32(length))
	loadtest.Drip(t, address, clients, frame, first)
}

// hang asks for a path, and never reads the response.
func hang(t *testing.T, address, path string) {
	client := k.Dial(t, address)
	tcp, _ := client.Conn.(*net.TCPConn)
	k.Must(t, tcp.SetReadBuffer(4096))
	client.SendRaw([]byte(strings.Repeat("GET "+path+" HTTP/1.1\r\nHost: batchfit\r\n\r\n", 3)))
}

// writeCapture writes a capture in which connections each send one Produce request within half a second, and never close.
func writeCapture(t *testing.T, connections int) (path string) {
	file, err := os.Create(filepath.Join(t.TempDir(), "many.pcap"))
	k.Must(t, err)
	defer file.Close()
	buffered := bufio.NewWriter(file)
	capture, packet := pcapgo.NewWriter(buffered), gopacket.NewSerializeBuffer()
	k.Must(t, capture.WriteFileHeader(65535, layers.LinkTypeRaw))
	request := produceFrame("events", k.Uncompressed(k.Noise(1, 1, 10)))
	for i := range connections {
		ip := &layers.IPv4{Version: 4, TTL: 1, Protocol: layers.IPProtocolTCP, SrcIP: net.IP{127, 0, 1, byte(i >> 15)}, DstIP: net.IP{127, 0, 0, 1}}
		tcp := &layers.TCP{SrcPort: layers.TCPPort(1<<15 + i%(1<<15)), DstPort: 9092, ACK: true}
		k.Must(t, gopacket.SerializeLayers(packet, gopacket.SerializeOptions{FixLengths: true}, ip, tcp, gopacket.Payload(request)))
		size := len(packet.Bytes())
		k.Must(t, capture.WritePacket(gopacket.CaptureInfo{Timestamp: time.Unix(1_700_000_000, int64(i)*1000), Length: size, CaptureLength: size}, packet.Bytes()))
	}
	k.Must(t, buffered.Flush())
	return file.Name()
}
