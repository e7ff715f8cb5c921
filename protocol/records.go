package protocol

import (
	"math"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/buffer"
)

// NoTimestamp is the timestamp of a record that has none, as all magic 0 records do.
const NoTimestamp = -1

// Records is a verified and decompressed batch, from which any run of records can be written as a batch of its
// own. It points into the bytes that it was opened from. Runs are half-open: from is in, to is not.
type Records struct {
	Batch

	data     []byte         // the records, uncompressed
	inflated *buffer.Buffer // holds data if the batch was compressed
	index    []entry
	dialect  dialect
	// messages is true if data holds magic 0 or 1, whatever is written.
	messages bool
	// hashed is true of an idempotent batch. Its pieces need digests, and a record is cheapest to hash as it is indexed.
	hashed  bool
	fetched bool
	header  kmsg.RecordBatch // of a message set, only Attributes is set: those of its wrapper

	budget          Room
	maxBytes, taken int
	// inflatedBytes is inflated's part of taken. EncodingRoom is what the allowance has left once the batch is open.
	inflatedBytes, encodingRoom int
}

// Record is what may be known of a record without looking at its contents.
type Record struct {
	// Bytes is its uncompressed size: the value of its length field.
	Bytes     int
	Timestamp int64
	NullKey   bool
}

// OpenRecords checks a batch as a broker would (checksums, lengths, count, offsets, flags) and indexes its
// records. Errors are of type *BatchError.
func OpenRecords(data []byte, budget Room) (*Records, error) { return openRecords(data, budget, false) }

// OpenFetched is OpenRecords for one batch or message of a Fetch response, which has its offset. A batch from which
// compaction has removed records does not open.
func OpenFetched(data []byte, budget Room) (*Records, error) { return openRecords(data, budget, true) }

func openRecords(data []byte, budget Room, fetched bool) (*Records, error) {
	batch, err := ParseBatch(data)
	if err != nil {
		return nil, err
	}
	r := &Records{Batch: batch, fetched: fetched, budget: budget, maxBytes: min(budget.MaxBytes(), math.MaxInt32)} // entries hold 32-bit offsets
	// Unless the batch shows another dialect, codecs are framed as the Java client of its time frames them.
	r.messages, r.dialect = batch.Magic < 2, dialect{xerial: true, oldLZ4: batch.Magic == 0}
	if batch.Magic == 2 {
		r.hashed = batch.ProducerID >= 0 && !fetched
		err = r.openBatch(data)
	} else {
		err = r.openMessageSet(data)
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	r.Count = len(r.index)
	return r, nil
}

// Close frees the decompressed records. Only the fields of Batch may be used afterwards.
func (r *Records) Close() {
	r.inflated.Release()
	releaseIndex(r.index)
	r.inflated, r.data, r.index = nil, nil, nil
	r.Give(r.taken)
}

// At describes record i.
func (r *Records) At(i int) Record {
	e := &r.index[i]
	return Record{Bytes: int(e.size), Timestamp: e.timestamp, NullKey: e.nullKey}
}

// Largest returns the index and size of the largest record in a run.
func (r *Records) Largest(from, to int) (index, bytes int) {
	index = from
	for i := from; i < to; i++ {
		if size := int(r.index[i].size); size > bytes {
			index, bytes = i, size
		}
	}
	return index, bytes
}

// AppendBatch appends a run as a batch in the format and codec of the original.
func (r *Records) AppendBatch(dst []byte, from, to int) []byte {
	if r.Magic == 2 {
		return r.appendBatch(dst, from, to)
	}
	return r.appendMessageSet(dst, from, to)
}

// MaxEncodedSize returns, without looking at each record, about the most bytes that AppendBatch needs for a run.
func (r *Records) MaxEncodedSize(from, to int) int {
	const longestRecordHeader = 21
	size := 2*BatchOverhead + r.runBytes(from, to) + longestRecordHeader
	if r.Codec != None {
		size += size / 5 // snappy asks for a sixth
	}
	return size
}

// SizeWith returns the size of a run as a magic 2 batch compressed with codec, framed as a broker frames it. A long run
// is compressed in parts, and a part that there is no memory for counts as uncompressed.
func (r *Records) SizeWith(codec Codec, from, to int) int {
	if codec == None {
		return r.PlainSize(from, to)
	}
	const longestPart = 4 << 20
	size := BatchOverhead
	for from < to {
		end := min(r.reachBytes(from, min(longestPart, r.encodingRoom/8)), to)
		size, from = size+r.compressedSize(codec, from, end), end
	}
	return size
}

func (r *Records) compressedSize(codec Codec, from, to int) int {
	uncompressed := r.PlainSize(from, to)
	most := max(uncompressed+uncompressed/5, r.MaxEncodedSize(from, to)) // snappy asks for a sixth
	bytes := 2*buffer.Capacity(most) + codec.compressorBytes()
	if uncompressed > r.encodingRoom/6 || r.Take(bytes) != nil {
		return uncompressed - BatchOverhead
	}
	defer r.Give(bytes)
	packed := buffer.Get(most)
	defer packed.Release()
	packed.B = r.appendRecords(packed.B, codec, dialect{xerial: true}, from, to)
	return len(packed.B)
}

// MaxTimestampOf returns the largest timestamp in a run.
func (r *Records) MaxTimestampOf(from, to int) int64 {
	newest := r.index[from].timestamp
	for i := from + 1; i < to; i++ {
		newest = max(newest, r.index[i].timestamp)
	}
	return newest
}
