//go:build integration

package integration

import (
	"encoding/binary"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/internal/testkit/proxytest"
)

// oddBatches are batches that a broker may or may not accept. Each is made from 60 keyed records of 1000 bytes.
var oddBatches = map[string]func(k.Batch) []byte{
	"offset deltas are all 0": func(b k.Batch) []byte {
		b.ZeroOffsetDeltas = true
		return b.Encode()
	},
	"the delete-horizon flag":   withHeaderBits(22, 0x40),
	"the log-append-time flag":  withHeaderBits(22, 0x08),
	"the control flag":          withHeaderBits(22, 0x20),
	"an unknown flag":           withHeaderBits(21, 0x04),
	"a base offset":             withHeaderBits(7, 5),
	"a wrong last offset delta": withHeaderBits(25, 1),
	"a wrong max timestamp":     withHeaderBits(39, 0xff),
	"a few bytes follow":        func(b k.Batch) []byte { return append(b.Encode(), 0, 0, 0) },
	"half a batch follows":      func(b k.Batch) []byte { return append(b.Encode(), b.Encode()[:100]...) },
	"zeros follow":              func(b k.Batch) []byte { return append(b.Encode(), make([]byte, 100)...) },
	"a second batch follows":    func(b k.Batch) []byte { return slices.Concat(b.Encode(), b.Encode()) },
	"fewer records are counted": func(b k.Batch) []byte {
		data := b.Encode()
		binary.BigEndian.PutUint32(data[23:], 58)
		binary.BigEndian.PutUint32(data[57:], 59)
		return k.Seal(data)
	},
	"no key": func(b k.Batch) []byte {
		b.Records[50].Key = nil
		return b.Encode()
	},
	"no key, then a timestamp out of range": func(b k.Batch) []byte {
		b.Records[10].Key, b.Records[50].Timestamp = nil, 1
		return b.Encode()
	},
	"a timestamp out of range, then no key": func(b k.Batch) []byte {
		b.Records[10].Timestamp, b.Records[50].Key = 1, nil
		return b.Encode()
	},
	"both in one record": func(b k.Batch) []byte {
		b.Records[50].Timestamp, b.Records[50].Key = 1, nil
		return b.Encode()
	},
	"a timestamp out of range, then a large record": func(b k.Batch) []byte {
		b.Records[10].Timestamp, b.Records[50].Value = 1, make([]byte, 6000)
		return b.Encode()
	},
}

func withHeaderBits(at int, bits byte) func(k.Batch) []byte {
	return func(b k.Batch) []byte {
		data := b.Encode()
		data[at] |= bits
		return k.Seal(data)
	}
}

func TestOversizedBatchIsJudgedAsTheBrokerJudgesItUnderAHigherLimit(t *testing.T) {
	onBoth(t, func(t *testing.T, c cluster) {
		configs := []string{"cleanup.policy=compact", "message.timestamp.difference.max.ms=3600000"}
		if !c.isOld() {
			configs = []string{"cleanup.policy=compact", "message.timestamp.before.max.ms=3600000", "max.decompressed.message.bytes=5000"}
		}
		high, low := c.topic(configs...), c.topic(append(configs, "max.message.bytes=20000")...)
		p := proxytest.Start(t, c.Addr())
		var accepted [][]byte
		for name, encode := range oddBatches {
			for _, codec := range []int8{k.None, k.Gzip} {
				batch := k.Batch{Magic: 2, Codec: codec, Records: k.Noise(1, 60, 1000)}
				for i := range batch.Records {
					batch.Records[i].Key, batch.Records[i].Timestamp = fmt.Append(nil, name, codec, i), time.Now().UnixMilli()
				}
				data := encode(batch)
				errorFrom := func(client *k.Client, topic string) *kerr.Error {
					defer client.Close()
					req := c.request(topic, batch)
					req.Topics[0].Partitions[0].Records = data
					client.Send(req)
					frame, err := k.ReadFrame(client)
					if err != nil { // Kafka 2.0 closes the connection on some
						return kerr.NetworkException
					}
					resp := kmsg.ProduceResponse{Version: req.Version}
					k.Must(t, resp.ReadFrom(frame[4:]))
					return kerr.TypedErrorForCode(resp.Topics[0].Partitions[0].ErrorCode)
				}
				want, got := errorFrom(k.Dial(t, c.Addr()), high), errorFrom(p.Dial(), low)
				switch {
				case c.isOld() && want == kerr.CorruptMessage && got == kerr.InvalidRecord: // its name from Kafka 2.4 on
					want = got
				case name == "half a batch follows": // the broker acknowledges it, and drops its records
					k.Equal(t, "the broker's error", want, nil)
					want = kerr.InvalidRecord
				case name == "offset deltas are all 0" && want == kerr.UnknownServerError: // Kafka 4 fails to renumber compressed ones
					want = nil
				}
				if want == nil {
					accepted = append(accepted, k.Values(batch.Records)...)
				}
				if got != want {
					t.Errorf("%s, %s: got %v, and the broker gives %v", name, k.Codecs[codec], got, want)
				}
			}
		}
		c.wantStored(low, accepted)
	})
}
