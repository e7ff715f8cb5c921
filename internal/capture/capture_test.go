package capture_test

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/layers"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/capture"
	"github.com/batchfit/batchfit/internal/diagnosis"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

var ethernet = format{link: layers.LinkTypeEthernet}

// conversation has four batches that fit and two that the broker rejects.
func conversation() *wire {
	w := newWire(50000)
	w.exchange(&kmsg.ApiVersionsRequest{Version: 3, ClientSoftwareName: "apache-kafka-java", ClientSoftwareVersion: "3.9.1"}, new(kmsg.ApiVersionsResponse))
	for range 2 {
		w.produce(5, 0)
		w.produce(50, kerr.MessageTooLarge.Code)
		w.produce(5, 0)
	}
	return w
}

const whole = "6 batches, 120 records, map[fit:4 flagged:2]"

func read(t *testing.T, file []byte, limit int) (report diagnosis.Report, counts, notes string) {
	t.Helper()
	report, err := capture.Read(bytes.NewReader(file), limit)
	k.Must(t, err)
	if counts = fmt.Sprintf("%d batches, %d records", report.Batches, report.Records); len(report.Topics) > 0 {
		counts += fmt.Sprint(", ", report.Topics[0].Outcomes)
	}
	return report, counts, strings.Join(report.Notes, "\n")
}

func TestEveryLinkAndFileFormatGivesTheSameReport(t *testing.T) {
	for _, link := range []layers.LinkType{layers.LinkTypeEthernet, layers.LinkTypeLinuxSLL, layers.LinkTypeLinuxSLL2, layers.LinkTypeNull, layers.LinkTypeRaw} {
		for variant := range 8 {
			f := format{link: link, ipv6: variant&1 != 0, next: variant&2 != 0, vlan: variant&4 != 0 && link == layers.LinkTypeEthernet}
			file := f.file(t, conversation().segments)
			if variant&4 != 0 {
				var zipped bytes.Buffer
				w := gzip.NewWriter(&zipped)
				_, _ = w.Write(file)
				k.Must(t, w.Close())
				file = zipped.Bytes()
			}
			report, counts, notes := read(t, file, 20_000)
			k.Equal(t, fmt.Sprintf("%+v", f), counts+notes, whole)
			k.Contains(t, report.Findings[0].Evidence, "producer-1 (Java 3.9.1)", "20000 bytes (set by --limit)", "largest record is 1.0 kB")
		}
	}
}

func TestRetransmittedAndReorderedSegmentsChangeNothing(t *testing.T) {
	for seed := range uint64(50) {
		random, segments := rand.New(rand.NewPCG(seed, 0)), conversation().segments
		for range 20 {
			i := 2 + random.IntN(len(segments)-8)
			j := i + random.IntN(6)
			segments[i], segments[j] = segments[j], segments[i]
			segments = slices.Insert(segments, j, segments[random.IntN(j)])
		}
		_, counts, notes := read(t, ethernet.file(t, segments), 20_000)
		k.Equal(t, fmt.Sprint("seed ", seed), counts+notes, whole)
	}
}

func TestWhatACaptureLacksIsSaid(t *testing.T) {
	all := conversation().segments
	file, next := ethernet.file(t, all), format{link: layers.LinkTypeEthernet, next: true}.file(t, all)
	for _, c := range []struct {
		file         []byte
		counts, note string
	}{
		{ethernet.file(t, all[20:]), "4 batches, 65 records, map[fit:3 flagged:1]", "in mid-stream"},
		{ethernet.file(t, slices.Delete(slices.Clone(all), 20, 22)), whole, "segments are missing: 1, of 2800 bytes"},
		{ethernet.file(t, slices.Delete(slices.Clone(all), 9, 10)), "5 batches, 70 records, map[fit:4 flagged:1]", "segments are missing"},
		{file[:len(file)-2000], "5 batches, 115 records, map[fit:3 flagged:2]", "cut off"},
		{next[:len(next)-2000], "5 batches, 115 records, map[fit:3 flagged:2]", "cut off"},
		{format{link: layers.LinkTypeEthernet, snap: 256}.file(t, all), whole, "snap length of 256"},
	} {
		_, counts, notes := read(t, c.file, 20_000)
		k.Equal(t, c.note, counts, c.counts)
		k.Contains(t, notes, c.note)
	}
}

func TestCaptureOfWhichNothingCanBeReadIsAFailure(t *testing.T) {
	all, secured := conversation().segments, newWire(50001)
	secured.write(true, []byte("\x16\x03\x01\x02\x00\x01 and so on"))
	file := ethernet.file(t, all)
	for want, file := range map[string][]byte{
		"empty":                           nil,
		"not a pcap":                      []byte("12:00:01 IP localhost.9092"),
		"in 0 packets":                    file[:24],
		"cut off after 0 packets":         file[:24+16],
		"a packet claims 4294967295":      append(slices.Clone(file[:24]), bytes.Repeat([]byte{0xff}, 100)...),
		"snap length of 64":               format{link: layers.LinkTypeEthernet, snap: 64}.file(t, all),
		"use TLS":                         ethernet.file(t, secured.segments),
		"link type that is not supported": format{link: layers.LinkTypeFDDI}.file(t, all),
	} {
		_, err := capture.Read(bytes.NewReader(file), 0)
		k.Contains(t, fmt.Sprint(err), want)
	}
}

func TestPacketsWithMoreCapturedThanTheirOriginalLengthAreRead(t *testing.T) {
	for _, next := range []bool{false, true} {
		_, counts, notes := read(t, format{link: layers.LinkTypeEthernet, next: next, understated: 14}.file(t, conversation().segments), 20_000)
		k.Equal(t, fmt.Sprint("pcapng ", next), counts+notes, whole)
	}
}

func TestPcapIsReadInEitherByteOrderAndResolution(t *testing.T) {
	for _, order := range []binary.AppendByteOrder{binary.BigEndian, binary.LittleEndian} {
		for magic, halfSecond := range map[uint32]uint32{0xa1b2c3d4: 500_000, 0xa1b23c4d: 500_000_000} {
			file := order.AppendUint16(order.AppendUint16(order.AppendUint32(nil, magic), 2), 4)
			put := func(fields ...uint32) {
				for _, field := range fields {
					file = order.AppendUint32(file, field)
				}
			}
			put(0, 0, 100, uint32(layers.LinkTypeEthernet)) // less of a snap length than it captures
			for _, s := range conversation().segments {
				data := ethernet.packet(t, s)
				put(1_700_000_000, halfSecond, uint32(len(data)), uint32(len(data)))
				file = append(file, data...)
			}
			report, counts, notes := read(t, file, 20_000)
			k.Equal(t, fmt.Sprint(order, magic), counts+notes, whole)
			k.Equal(t, "time", report.To.UnixMilli(), 1_700_000_000_500)
		}
	}
}

func TestApiVersionsWithBytesAfterItsEndIsNoGap(t *testing.T) {
	w := newWire(50000)
	frame := append(w.frame(new(kmsg.ApiVersionsRequest)), 0, 0, 0, 0) // as librdkafka 0.11 sends it
	binary.BigEndian.PutUint32(frame, uint32(len(frame)-4))
	w.write(true, frame)
	w.write(false, k.ResponseFrame(w.correlationID, new(kmsg.ApiVersionsResponse)))
	w.produce(5, 0)
	_, counts, notes := read(t, ethernet.file(t, w.segments), 20_000)
	k.Equal(t, "counts and notes", counts+notes, "1 batches, 5 records, map[fit:1]")
}

func TestRequestIsFoundInTheMiddleOfASegment(t *testing.T) {
	w := newWire(50000)
	var pipelined []byte
	for i := range uint64(4) {
		req := k.Produce("span", k.Uncompressed(k.Noise(i, 3, 1000)))
		req.Acks = 0
		pipelined = append(pipelined, w.frame(req)...)
	}
	w.write(true, pipelined)
	_, counts, _ := read(t, ethernet.file(t, w.segments[3:]), 0)
	k.Equal(t, "counts", counts, "3 batches, 9 records, map[fit:3]")
}

func TestLimitComesFromTheCaptureOrIsMarkedAsAssumed(t *testing.T) {
	limitOf := func(w *wire) string {
		report, _, _ := read(t, ethernet.file(t, w.segments), 0)
		return fmt.Sprint(report.Topics[0].Limit, " ", report.Topics[0].LimitSource)
	}
	w := newWire(50000)
	w.produce(45, 0)
	k.Equal(t, "with nothing to go by", limitOf(w), "1048588 assumed")
	w.produce(50, kerr.MessageTooLarge.Code)
	k.Equal(t, "after a rejection", limitOf(w), "45466 learned")
	w.exchange(&kmsg.DescribeConfigsRequest{Version: 1}, &kmsg.DescribeConfigsResponse{Resources: []kmsg.DescribeConfigsResponseResource{{
		ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: "span",
		Configs: []kmsg.DescribeConfigsResponseResourceConfig{{Name: "max.message.bytes", Value: new("48000"), Source: kmsg.ConfigSourceDynamicTopicConfig}},
	}}})
	w.produce(1, 0)
	k.Equal(t, "after DescribeConfigs", limitOf(w), "48000 topic")
}

func TestBrokerThatClosesOnLargeRequestsIsFound(t *testing.T) {
	var segments []segment
	for port := range layers.TCPPort(3) {
		w := newWire(50000 + port)
		w.produce(5, 0)
		w.write(true, w.frame(k.Produce("span", k.Uncompressed(k.Noise(1, 100, 1000))))[:30_000])
		w.add(false, layers.TCP{RST: true}, nil)
		segments = append(segments, w.segments...)
	}
	report, _, _ := read(t, ethernet.file(t, segments), 0)
	k.Equal(t, "kind", report.Findings[0].Kind, "request_too_large")
}

func TestClosingsAfterOversizedAcks0BatchesAreNotBlamedOnTheSizeOfRequests(t *testing.T) {
	for limit, records := range map[int]int{0: 1100, 50_000: 100} {
		var segments []segment
		for port := range layers.TCPPort(3) {
			w, req := newWire(50000+port), k.Produce("span", k.Uncompressed(k.Noise(uint64(port), records, 1000)))
			req.Acks = 0
			w.write(true, w.frame(req))
			w.write(true, w.frame(req)[:30_000])
			w.add(false, layers.TCP{RST: true}, nil)
			segments = append(segments, w.segments...)
		}
		report, _, _ := read(t, ethernet.file(t, segments), limit)
		var kinds []string
		for _, f := range report.Findings {
			kinds = append(kinds, f.Kind)
		}
		k.Equal(t, fmt.Sprint("findings with the limit ", limit), strings.Join(kinds, " "), "oversized_batches unseen_loss")
	}
}

func TestClosingsOnRequestsSmallerThanOneThatWasAcceptedAreNotBlamedOnSize(t *testing.T) {
	var segments []segment
	for port, records := range []int{500, 1, 1} {
		w := newWire(50000 + layers.TCPPort(port))
		w.produce(records, 0)
		w.write(true, w.frame(k.Produce("span", k.Uncompressed(k.Noise(1, 20, 1000)))))
		w.add(false, layers.TCP{RST: true}, nil)
		segments = append(segments, w.segments...)
	}
	report, _, _ := read(t, ethernet.file(t, segments), 0)
	k.Equal(t, "findings", len(report.Findings), 0)
}

func FuzzCapture(f *testing.F) {
	w := newWire(50000)
	w.exchange(&kmsg.MetadataRequest{Version: 12}, new(kmsg.MetadataResponse))
	w.produce(1, kerr.MessageTooLarge.Code)
	f.Add(ethernet.file(f, w.segments))
	f.Add(format{link: layers.LinkTypeLinuxSLL2, ipv6: true, next: true, snap: 300}.file(f, w.segments))
	f.Fuzz(func(t *testing.T, file []byte) {
		if report, err := capture.Read(bytes.NewReader(file), 0); err == nil {
			k.Must(t, report.WriteText(new(strings.Builder)))
		}
	})
}
