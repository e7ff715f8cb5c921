// Package stub is the stored format of a stub: the small record that stands in a topic for one whose value is in the
// offload store. It does no I/O.
package stub

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/batchfit/batchfit/protocol"
)

const (
	// HeaderKey is the key of a stub's last header.
	HeaderKey = "batchfit.offload"
	// ReaderID is the client id for which a proxy leaves stubs as they are. Were they resolved for batchfit's own commands,
	// prune would take every object as unused.
	ReaderID = "batchfit-stub-reader"
	// backedKey is the header by which bakdata's kafka-large-message-serde knows that a value is the URI of an object.
	backedKey = "__large.message.backed.value"

	// MaxBytes is the most that a stub's record takes uncompressed. A larger record is no stub, whatever its headers, so a
	// reader need not decompress more.
	MaxBytes = 2 << 20

	version     = "v1"
	headerForm  = version + " size=%d sha256=%x object=%s"
	chunksForm  = " chunks=%d:%d-%d"
	longestText = 1 << 10
)

// Errors that say why a record with the header is not read. They never quote it.
var (
	ErrMalformed = errors.New("the stub is malformed")
	ErrVersion   = errors.New("the stub has a format version that this release does not read")
)

// Stub is what a stub says of its value.
type Stub struct {
	// Store is the URI of the store, which ends in a slash.
	Store  string
	Object Object
	Size   int
	SHA256 [sha256.Size]byte
	// Chunks is set only if the store is a topic.
	Chunks Chunks
}

// Chunks are the partition of a store topic that has an object, and the offsets of its first and last chunk.
type Chunks struct {
	Partition   int32
	First, Last int64
}

// URI returns that of the object, which is the stub's value.
func (s *Stub) URI() string { return s.Store + s.Object.Path() }

func (s *Stub) inTopic() bool { return strings.HasPrefix(s.Store, "kafka://") }

// InBucket reports whether its store is S3.
func (s *Stub) InBucket() bool { return strings.HasPrefix(s.Store, "s3://") }

func (s *Stub) header() []byte {
	text := fmt.Appendf(nil, headerForm, s.Size, s.SHA256, s.Object.Path())
	if s.inTopic() {
		text = fmt.Appendf(text, chunksForm, s.Chunks.Partition, s.Chunks.First, s.Chunks.Last)
	}
	return text
}

// For returns the contents of the stub of a record.
func (s *Stub) For(record protocol.Fields) protocol.Fields {
	if record.Value = []byte(s.URI()); s.InBucket() {
		record = record.WithHeader(backedKey, []byte{1})
	}
	return record.WithHeader(HeaderKey, s.header())
}

// Longest returns a stub that takes at least as many bytes as any of the topic in a store. The topic's ID need not be known.
func Longest(store string, topic Topic) Stub {
	topic.Name, topic.ID = strings.Repeat("x", max(len(topic.Name), len(PrintID(topic.ID)))), [16]byte{}
	return Stub{Store: store, Object: topic.NewObject(), Size: math.MaxInt32, Chunks: Chunks{math.MaxInt32, math.MaxInt64, math.MaxInt64}}
}

// Passes reports whether record i would be taken for a stub in a batch of its own.
func Passes(records *protocol.Records, i int) bool {
	if records.At(i).Bytes > MaxBytes {
		return false
	}
	_, _, found := records.Fields(i).CutHeader(HeaderKey)
	return found
}

// Read reads a record that Passes. It returns the key and the headers that the client's record had.
func Read(stored protocol.Fields) (s Stub, record protocol.Fields, err error) {
	record, text, _ := stored.CutHeader(HeaderKey)
	if number, _, _ := bytes.Cut(text, []byte(" ")); string(number) != version {
		if digits, numbered := bytes.CutPrefix(number, []byte("v")); numbered && len(digits) > 0 && len(bytes.Trim(digits, "0123456789")) == 0 {
			return Stub{}, record, ErrVersion
		}
		return Stub{}, record, ErrMalformed
	}
	var digest []byte
	var path string
	// What this does not read stays zero, and fails the comparison with the header that the stub would have.
	_, _ = fmt.Sscanf(string(text[:min(len(text), longestText)]), headerForm+chunksForm, &s.Size, &digest, &path, &s.Chunks.Partition, &s.Chunks.First, &s.Chunks.Last)
	copy(s.SHA256[:], digest)
	var named, found bool
	s.Object, named = ParseObject(path)
	s.Store, found = strings.CutSuffix(string(record.Value), path)
	if !named || !found || !bytes.Equal(text, s.header()) || s.Size < 0 || s.Size > math.MaxInt32 || s.Chunks.Partition < 0 || s.Chunks.First < 0 || s.Chunks.Last < s.Chunks.First {
		return Stub{}, record, ErrMalformed
	}
	if s.InBucket() {
		if record, _, found = record.CutHeader(backedKey); !found {
			return Stub{}, record, ErrMalformed
		}
	}
	record.Value = nil
	return s, record, nil
}

// MayBeURI reports whether a value may be that of a stub. That is all there is to go by once a broker has
// converted a record to a message format without headers.
func MayBeURI(value []byte) bool {
	const longestURI, segments = 8 << 10, 3
	scheme, _, _ := bytes.Cut(value[:min(len(value), len("kafka://"))], []byte("://"))
	if len(value) > longestURI || string(scheme) != "kafka" && string(scheme) != "s3" && string(scheme) != "file" {
		return false
	}
	start := len(value)
	for range segments {
		start = max(bytes.LastIndexByte(value[:start], '/'), 0)
	}
	_, ok := ParseObject(string(value[start+1:]))
	return ok
}
