package limits

import "github.com/batchfit/batchfit/protocol"

// Size is a batch's size as the broker counts it: the larger of the size received and the size stored.
// Where the broker compresses the batch itself, that can only be estimated.
type Size struct {
	// Bytes is the best estimate. The truth lies from Least to Most.
	Bytes, Least, Most int
}

// Exact reports whether the size is certain.
func (s Size) Exact() bool { return s.Least == s.Most }

// Predicted reports whether the size comes from the topic's earlier batches, and the batch itself was not opened.
func (s Size) Predicted() bool { return s.Most == Unbounded }

func exactly(bytes int) Size { return Size{bytes, bytes, bytes} }

// Measure describes the records of one partition in a request. It opens them only if the broker will store
// something other than what was sent, and the topic's recent batches do not show that this one clearly fits.
// Bytes that cannot be opened count at their length, and the error says why; the broker is left to reject them.
func (l Limit) Measure(data []byte, budget protocol.Room) (protocol.Batch, Size, error) {
	batch, err := protocol.ParseBatch(data)
	if err != nil || l.storedAsSent(batch) {
		return batch, exactly(len(data)), err
	}
	if size, fits := l.ratios.predict(batch, len(data), l); fits {
		return batch, size, nil
	}
	records, err := protocol.OpenRecords(data, budget)
	if err != nil {
		return batch, exactly(len(data)), err
	}
	defer records.Close()

	size, uncompressed, estimate := l.measureOpened(records, 0, records.Count, len(data))
	l.ratios.learn(batch, len(data), uncompressed, estimate, l)
	if l.Configs != nil && l.Configs.OldFormat && isBareMessages(batch) && l.Configs.StoredCodec(batch.Codec) == protocol.None && !l.Unsendable(len(data)) {
		// Each message is checked by itself. Only segment.bytes applies to the set, and Kafka 3 may report an
		// old format that it does not use, so this is not certain.
		largest := largestMessage(records, 0, records.Count)
		size = Size{Bytes: largest, Least: largest, Most: max(size.Most, len(data))}
	}
	return records.Batch, size, nil
}

// MeasureRun returns the size of a run of records that takes sent bytes as a batch in its original format.
func (l Limit) MeasureRun(records *protocol.Records, from, to, sent int) Size {
	if l.storedAsSent(records.Batch) {
		return exactly(sent)
	}
	size, _, _ := l.measureOpened(records, from, to, sent)
	return size
}

// measureOpened measures a run that is not stored as sent. Estimate is its size as stored, or 0 if it was not compressed
// to find that.
func (l Limit) measureOpened(records *protocol.Records, from, to, sent int) (size Size, uncompressed, estimate int) {
	received := sent
	if isBareMessages(records.Batch) && !l.Unsendable(sent) {
		received = largestMessage(records, from, to)
	}
	uncompressed = records.PlainSize(from, to)
	worst := WorstCase(uncompressed)

	switch codec := l.Configs.StoredCodec(records.Codec); {
	case codec == protocol.None:
		size = exactly(max(received, uncompressed))
	case codec == records.Codec:
		// A converted wrapper mostly shrinks, as records have less overhead than messages.
		size = Size{Bytes: received, Least: received, Most: max(received, min(worst, 2*received))}
	case worst <= min(l.Safe, l.Cap):
		size = Size{Bytes: received, Least: received, Most: max(received, worst)} // it fits anyway, so no estimate is needed
	default:
		estimate = records.SizeWith(codec, from, to)
		estimate = min(estimate+estimate/32, worst)
		if l.correction > 0 && to-from > 1 { // other batches do not show that a record can never fit
			estimate = int(min(float64(estimate)*float64(l.correction), float64(worst)))
		}
		size = Size{Bytes: max(received, estimate), Least: received, Most: max(received, worst)}
	}
	return size, uncompressed, estimate
}

// WorstCase bounds the size of uncompressed bytes once any of Kafka's codecs has failed to compress them.
func WorstCase(uncompressed int) int { return uncompressed + uncompressed/64 + 64 }

func (l Limit) storedAsSent(batch protocol.Batch) bool {
	return batch.Magic == 2 && l.Configs.StoredCodec(batch.Codec) == batch.Codec
}

// isBareMessages is true of a message set without a wrapper, in which the broker receives each message as a
// batch of its own.
func isBareMessages(batch protocol.Batch) bool {
	return batch.Magic < 2 && batch.Codec == protocol.None
}

func largestMessage(records *protocol.Records, from, to int) int {
	const offsetAndLength = 12
	_, bytes := records.Largest(from, to)
	return bytes + offsetAndLength
}
