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
	var key, value []byte
	if r.messages {
		key, value = r.keyAndValue(e)
	} else {
		at := int(e.start) // the fields were verified when the batch was opened
		field := func() []byte {
			length, start := varintAt(r.data, at)
			at = start + int(max(length, 0))
			return r.data[start:at]
		}
		key, value = field(), field()
		var headers int32
		for headers, at = varintAt(r.data, at); headers > 0; headers-- {
			o.HeaderBytes += len(field()) + len(field())
		}
	}
	if o.KeyBytes, o.ValueBytes = len(key), len(value); !o.NullKey {
		sum := sha256.Sum256(key)
		o.KeyHash = [4]byte(sum[:])
	}
	return o
}
