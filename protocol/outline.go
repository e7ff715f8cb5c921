package protocol

import "crypto/sha256"

// Outline is enough to find a record again in its producer's data, and holds nothing of its content.
type Outline struct {
	Timestamp int64
	// KeyHash is the start of the key's SHA-256, unless NullKey.
	KeyHash [4]byte
	NullKey bool
	// HeaderBytes sums the headers' keys and values.
	KeyBytes, HeaderBytes, ValueBytes int
}

// Outline describes record i.
func (r *Records) Outline(i int) Outline {
	e := &r.index[i]
	o := Outline{Timestamp: e.timestamp, NullKey: e.nullKey}
	f := r.Fields(i)
	for key, value := range f.Headers() {
		o.HeaderBytes += len(key) + len(value)
	}
	if o.KeyBytes, o.ValueBytes = len(f.Key), len(f.Value); !o.NullKey {
		sum := sha256.Sum256(f.Key)
		o.KeyHash = [4]byte(sum[:])
	}
	return o
}
