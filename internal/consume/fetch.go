package consume

import (
	"hash/crc32"
	"math"
	"slices"
	"time"

	"github.com/batchfit/batchfit/internal/diagnosis"
	"github.com/batchfit/batchfit/protocol"
)

// sampleSize is how many partitions of an old Fetch are checked. Those of a larger request take turns.
const sampleSize = 32

// fetches is what a Watcher keeps from one Fetch to the next.
type fetches struct {
	sampleFrom int
	// unread is set from a response that is larger than its request allowed, until the next Fetch shows it to be read.
	unread *diagnosis.Stall
}

// position is what an old Fetch asks of a partition.
type position struct {
	topicHash uint32
	partition int32
	offset    int64
	maxBytes  int
}

func (w *Watcher) fetchRequest(r *Request, frame []byte, h protocol.RequestHeader, now time.Time) (follow bool) {
	if h.Version > protocol.MaxVersion(h.Key) {
		return false
	}
	w.unread = nil
	if w.Consumers.Fetches(r.who, now) {
		protocol.WalkFetchRequest(frame, h, func(p *protocol.FetchPosition) {
			largest := math.MaxInt
			if h.Version < protocol.FirstWholeFetch {
				largest = p.MaxBytes
			}
			w.Consumers.FetchesAt(r.who, w.topicName(&p.Topic), p.Partition, p.Offset, largest, now)
		})
	}
	if h.Version >= protocol.FirstWholeFetch {
		r.maxBytes = protocol.WalkFetchRequest(frame, h, nil)
		return r.maxBytes > 0
	}
	var sample []position
	partitions := 0
	protocol.WalkFetchRequest(frame, h, func(p *protocol.FetchPosition) {
		if partitions++; partitions > w.sampleFrom && len(sample) < sampleSize {
			sample = append(sample, position{crc32.ChecksumIEEE(p.Topic.Name()), p.Partition, p.Offset, p.MaxBytes})
		}
	})
	if w.sampleFrom += sampleSize; w.sampleFrom >= partitions {
		w.sampleFrom = 0
	}
	r.sample = sample
	return len(sample) > 0
}

// readOldFetch looks for partitions that have records, of which the response holds none whole. A broker cuts the first
// batch off at the request's size, or leaves it out if it would have to convert it to an older format.
func (w *Watcher) readOldFetch(r *Request, response *protocol.Cursor, now time.Time) {
	who, sample := r.who, r.sample
	protocol.WalkFetchResponse(response, r.version, func(p *protocol.Fetched) {
		if p.Error != 0 || p.FirstBatch > 0 && p.FirstBatch <= p.Bytes {
			return
		}
		hash := crc32.ChecksumIEEE(p.Topic.Name())
		i := slices.IndexFunc(sample, func(s position) bool { return s.partition == p.Partition && s.topicHash == hash })
		if i < 0 || sample[i].offset >= p.HighWatermark || sample[i].maxBytes <= 0 {
			return
		}
		if p.FirstBatch > 0 && p.FirstBatch <= sample[i].maxBytes { // a broker's padding, where conversion has left nothing
			return
		}
		s := diagnosis.Stall{Kind: diagnosis.FetchTooSmall, Client: who, Offset: sample[i].offset, Lag: p.HighWatermark - sample[i].offset, Allowed: sample[i].maxBytes, Bytes: p.FirstBatch}
		w.describe(&s, p)
		if limit := w.Topics.Topic(s.Topic).Limit(now); limit.Configs != nil {
			s.TopicLimit = limit.Configs.Bytes
		}
		// Compaction can also leave nothing below the high watermark, which is likelier than a batch over the topic's limit.
		if s.Bytes > 0 || s.TopicLimit == 0 || s.TopicLimit > s.Allowed {
			w.Consumers.Stalled(&s, now)
		}
	})
}

// readLargeFetch takes a response that is larger than its request allowed, mostly for its first batch. A client whose
// limit on responses it is over can never get past it.
func (w *Watcher) readLargeFetch(r *Request, response *protocol.Cursor) {
	s := &diagnosis.Stall{Kind: diagnosis.ResponseTooLarge, Client: r.who, Offset: -1, Allowed: r.maxBytes, Bytes: r.responseBytes}
	// This comes before the response is passed on, as the client may send its next Fetch as soon as it has that.
	w.mu.Lock()
	w.unread = s
	w.mu.Unlock()
	found := false
	protocol.WalkFetchResponse(response, r.version, func(p *protocol.Fetched) {
		if !found && p.Bytes > 0 {
			found = true
			w.mu.Lock()
			defer w.mu.Unlock()
			if w.describe(s, p); p.FirstBatch <= s.Allowed {
				s.BatchOffsets = 0 // smaller batches would not help
			}
		}
	})
}

func (w *Watcher) describe(s *diagnosis.Stall, p *protocol.Fetched) {
	s.Topic, s.Partition, s.BatchOffsets, s.NextOffset = w.topicName(&p.Topic), p.Partition, p.FirstOffsets, p.NextOffset
}

// BrokerClosed notes that the connection is about to end through no act of the client.
func (w *Watcher) BrokerClosed() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unread = nil
}

// Closed notes that the client's side of the connection has ended.
func (w *Watcher) Closed(now time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.unread != nil && w.unread.Topic != "" {
		w.Consumers.Stalled(w.unread, now)
	}
	w.unread = nil
}
