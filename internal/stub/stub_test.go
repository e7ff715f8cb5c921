package stub_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/stub"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
	"github.com/batchfit/batchfit/protocol"
)

// These are stubs of format 1 as topics have them. Every later release must read them.
const (
	path   = "cluster-1/AQIAAAAAAAAAAAAAAAAAAA/00112233445566778899aabbccddeeff"
	header = "v1 size=5 sha256=2cf24dba5fb0a30e26e83b2ac5b9e29e1b161e5c1fa7425e73043362938b9824 object=" + path
)

var (
	own     = kmsg.Header{Key: "trace", Value: []byte("7")}
	backed  = kmsg.Header{Key: "__large.message.backed.value", Value: []byte{1}}
	samples = map[string]k.Record{
		"file:///var/large/": record("file:///var/large/"+path, header),
		"kafka://large/":     record("kafka://large/"+path, header+" chunks=2:10-14"),
		"s3://bucket/large/": record("s3://bucket/large/"+path, header, backed),
	}
	budget = protocol.FixedRoom(0)
)

func record(value, text string, before ...kmsg.Header) k.Record {
	return k.Record{Key: []byte("key"), Value: []byte(value), Timestamp: 1000, Headers: slices.Concat([]kmsg.Header{own}, before, []kmsg.Header{{Key: "batchfit.offload", Value: []byte(text)}})}
}

func alone(r k.Record) []byte { return k.Uncompressed([]k.Record{r}).Encode() }

func read(t *testing.T, batch []byte) (stub.Stub, protocol.Fields, *protocol.Records, error) {
	t.Helper()
	records, err := stub.Open(batch, budget)
	k.Must(t, err)
	k.Equal(t, "it is a stub", records != nil, true)
	t.Cleanup(records.Close)
	s, fields, err := stub.Read(records.Fields(0))
	return s, fields, records, err
}

func around(records *protocol.Records, f protocol.Fields) []byte {
	before, after := records.BatchAround(0, f)
	return slices.Concat(before, f.Value, after)
}

func TestStubsOfFormat1AreReadAndWritten(t *testing.T) {
	for store, sample := range samples {
		for codec := range int8(len(k.Codecs)) { // the topic may have compressed it
			s, fields, records, err := read(t, k.Batch{Magic: 2, Codec: codec, Records: []k.Record{sample}}.Encode())
			k.Must(t, err)
			want := stub.Stub{Store: store, Size: 5, SHA256: sha256.Sum256([]byte("hello")), Object: stub.Object{Cluster: "cluster-1", Topic: "AQIAAAAAAAAAAAAAAAAAAA", Name: path[len(path)-32:]}}
			if store == "kafka://large/" {
				want.Chunks = stub.Chunks{Partition: 2, First: 10, Last: 14}
			}
			k.Equal(t, "stub", s, want)
			k.Equal(t, "its topic owns it", stub.Topic{ClusterID: "cluster-1", ID: [16]byte{1, 2}}.Owns(s.Object), true)
			k.SameValues(t, [][]byte{around(records, s.For(fields))}, [][]byte{alone(sample)})
			fields.Value = []byte("hello")
			k.SameValues(t, [][]byte{around(records, fields)}, [][]byte{alone(k.Record{Key: sample.Key, Value: fields.Value, Timestamp: 1000, Headers: []kmsg.Header{own}})})
			k.Equal(t, "converted, it is recognised", stub.MayBeURI(sample.Value), true)
			k.Equal(t, "so is a link", stub.MayBeURI([]byte("https://"+path)), false)
		}
	}
}

func TestAMalformedStubIsNotRead(t *testing.T) {
	const store = "file:///s/"
	withPath := func(other string) k.Record { return record(store+other, strings.Replace(header, path, other, 1)) }
	name := path[len(path)-32:]
	for what, r := range map[string]k.Record{
		"no text":               record(store+path, ""),
		"a negative size":       record(store+path, strings.Replace(header, "size=5", "size=-5", 1)),
		"a size beyond 32 bits": record(store+path, strings.Replace(header, "size=5", "size=5000000000", 1)),
		"a short digest":        record(store+path, strings.Replace(header, "2cf2", "", 1)),
		"more text":             record(store+path, header+" more"),
		"another value":         record(store+"elsewhere", header),
		"a path upwards":        withPath("../../" + name),
		"a longer path":         withPath("a/b/c/" + name),
		"an absolute path":      withPath("/etc/" + name),
		"a backslash":           withPath(`a/..\b/` + name),
		"a chosen name":         withPath("a/b/passwd"),
		"a topic without place": record("kafka://large/"+path, header),
		"chunks backwards":      record("kafka://large/"+path, header+" chunks=0:9-8"),
		"chunks in a folder":    record(store+path, header+" chunks=0:8-9"),
		"a bucket without mark": record("s3://bucket/"+path, header),
	} {
		_, _, _, err := read(t, alone(r))
		k.Equal(t, what+" is malformed", errors.Is(err, stub.ErrMalformed), true)
	}
	_, _, _, err := read(t, alone(record(store+path, "v2 anything")))
	k.Equal(t, "a later version is named", errors.Is(err, stub.ErrVersion), true)
}

func TestOnlyABatchWrittenWithOneSmallRecordIsAStub(t *testing.T) {
	sample := samples["file:///var/large/"]
	edited := func(at int, value uint32) []byte {
		batch := alone(sample)
		binary.BigEndian.PutUint32(batch[at:], binary.BigEndian.Uint32(batch[at:])|value)
		return k.Seal(batch)
	}
	notLast, large := sample, sample
	notLast.Headers, large.Key = append(slices.Clone(sample.Headers), own), make([]byte, stub.MaxBytes)
	for what, batch := range map[string][]byte{
		"two records":               k.Uncompressed([]k.Record{sample, sample}).Encode(),
		"the last of three records": edited(23, 2),
		"a control batch":           edited(19, 0x20),
		"a header behind it":        alone(notLast),
		"a large record":            alone(large),
		"a large compressed record": k.Batch{Magic: 2, Codec: k.Zstd, Records: []k.Record{large}}.Encode(),
		"an emptied batch":          k.Seal(append(alone(sample)[:57], 0, 0, 0, 0)),
	} {
		records, err := stub.Open(batch, budget)
		k.Must(t, err)
		k.Equal(t, what+" is a stub", records != nil, false)
	}
}

func TestATopicOwnsOnlyItsOwnObjects(t *testing.T) {
	topic, unnamed := stub.Topic{ClusterID: "c", Name: "events", ID: [16]byte{1}}, stub.Topic{ClusterID: "c", Name: "events"}
	for what, c := range map[string]struct {
		writer stub.Topic
		want   bool
	}{
		"itself":                   {topic, true},
		"itself before it had ids": {unnamed, true},
		"its earlier life":         {stub.Topic{ClusterID: "c", Name: "events", ID: [16]byte{2}}, false},
		"another cluster":          {stub.Topic{ClusterID: "d", Name: "events", ID: topic.ID}, false},
		"a topic named as its id":  {stub.Topic{ClusterID: "c", Name: stub.PrintID(topic.ID)}, false},
	} {
		k.Equal(t, what, topic.Owns(c.writer.NewObject()), c.want)
	}
	k.Equal(t, "a topic named as another's id owns its objects", stub.Topic{ClusterID: "c", Name: stub.PrintID(topic.ID), ID: [16]byte{3}}.Owns(topic.NewObject()), false)
	for _, cluster := range []string{"", "..", "a/b", "ünï", strings.Repeat("x", 300)} {
		object := stub.Topic{ClusterID: cluster, Name: "events"}.NewObject()
		parsed, _ := stub.ParseObject(object.Path())
		k.Equal(t, fmt.Sprintf("an object of the cluster %q", cluster), parsed, object)
	}
}

type countingBudget struct{ held, most int }

func (*countingBudget) MaxBytes() int { return 0 }
func (b *countingBudget) Give(n int)  { b.held -= n }

func (b *countingBudget) Take(n int) error {
	b.held += n
	b.most = max(b.most, b.held)
	return nil
}

func FuzzStoredBatches(f *testing.F) {
	for _, sample := range samples {
		for codec := range int8(len(k.Codecs)) {
			f.Add(k.Batch{Magic: 2, Codec: codec, Records: []k.Record{sample}}.Encode())
			f.Add(k.Batch{Magic: 1, Codec: min(codec, k.LZ4), Records: []k.Record{sample}}.Encode())
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		budget := new(countingBudget)
		if len(data) > 21 && data[16] == 2 {
			data = k.Seal(slices.Clone(data))
		}
		for batch, rest := stub.NextBatch(data); batch != nil; batch, rest = stub.NextBatch(rest) {
			if stub.IsMessage(batch) {
				stub.MayHaveBeen(batch, budget)
			} else if records, _ := stub.Open(batch, budget); records != nil {
				if _, fields, err := stub.Read(records.Fields(0)); err == nil {
					fields.Value = []byte("hello")
					restored, err := protocol.OpenFetched(around(records, fields), protocol.FixedRoom(1<<20))
					k.Must(t, err)
					k.Equal(t, "the value", string(restored.Fields(0).Value), "hello")
					restored.Close()
				}
				records.Close()
			}
		}
		k.Equal(t, "bytes still held", budget.held, 0)
		k.Equal(t, "the memory is bounded", budget.most <= 16<<20, true)
	})
}

func FuzzRead(f *testing.F) {
	for _, sample := range samples {
		f.Add(sample.Value, sample.Headers[len(sample.Headers)-1].Value)
	}
	f.Fuzz(func(t *testing.T, value, text []byte) {
		stored := protocol.Fields{Value: value}.WithHeader(backed.Key, backed.Value).WithHeader(stub.HeaderKey, text)
		s, fields, err := stub.Read(stored)
		if err != nil {
			return
		}
		again := s.For(fields)
		_, written, _ := again.CutHeader(stub.HeaderKey)
		k.Equal(t, "it is what would be written", bytes.Equal(again.Value, value) && bytes.Equal(written, text), true)
		parts := strings.Split(s.Object.Path(), "/")
		k.Equal(t, "its path stays in the store", len(parts) == 3 && !slices.Contains(parts, "..") && !slices.Contains(parts, ""), true)
	})
}
