package protocol

import "github.com/twmb/franz-go/pkg/kmsg"

// SetCodec makes the batches that are written from now on use another codec. Zstd needs magic 2.
func (r *Records) SetCodec(codec Codec) {
	r.Codec = codec
	r.header.Attributes = r.header.Attributes&^codecBits | int16(codec)
}

// Upgrade makes the batches that are written from now on magic 2, with the same codec. A magic 0 record gets
// NoTimestamp: with 0, retention would delete it at once.
func (r *Records) Upgrade() {
	if r.Magic == 2 {
		return
	}
	r.Magic, r.dialect.oldLZ4 = 2, false
	r.header = kmsg.RecordBatch{Magic: 2, Attributes: int16(r.Codec), PartitionLeaderEpoch: -1, ProducerID: -1, ProducerEpoch: -1}
}
