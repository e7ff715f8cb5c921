// Package limits knows what each topic accepts, and how that is known. It does no I/O and reads no clock.
package limits

import (
	"math"

	"github.com/batchfit/batchfit/internal/errcode"
)

// Source says where a limit came from. Its values are metric labels.
type Source string

// The sources of a limit.
const (
	SourceOperator Source = "operator" // --limit
	SourceRequest  Source = "request"  // --max-request-size, less what a request takes beside the batch
	SourceTopic    Source = "topic"    // max.message.bytes, set on the topic
	SourceBroker   Source = "broker"   // message.max.bytes, inherited from the broker
	SourceSegment  Source = "segment"  // segment.bytes, which is lower
	SourceLearned  Source = "learned"  // what the broker has accepted and rejected
	SourceAssumed  Source = "assumed"  // Kafka's default, for want of anything better
)

// Kafka's default limit.
const (
	DefaultBefore25 = 1000012
	Default         = 1048588
)

// Unbounded stands for a bound that is not known or not set.
const Unbounded = math.MaxInt

// Limit is what is known of a topic at one moment. The broker's real limit lies from Safe up to, but not
// including, Rejected; the two are adjacent when the topic's configs could be read.
type Limit struct {
	// Bytes and Source are the limit as it is reported.
	Bytes  int
	Source Source

	// Safe is the largest size that the broker is known to accept.
	Safe int
	// Rejected is the smallest size that it is known to reject.
	Rejected int
	// Cap is the operator's limit.
	Cap int
	// MaxSent, unless 0, is the most that a batch may take as it is sent. A larger one must not reach the broker.
	MaxSent int
	// Configs is nil if they could not be read. The pointer changes when they do, and when the broker has rejected a
	// batch whose size was predicted or estimated. Sizes from before such a change have to be measured again.
	Configs *Configs

	// likely is the best guess at the limit while the real one is unknown: Kafka's default, or what was learned before.
	likely int
	ratios *ratios
	// correction, unless 0, multiplies the estimates of a topic on which the broker has found them too low.
	correction float32
}

// Capped returns l under the operator's limit, unless that is 0.
func (l Limit) Capped(bytes int) Limit {
	if bytes == 0 {
		return l
	}
	if l.Cap = bytes; bytes < l.Rejected && (l.Configs != nil || l.Rejected == Unbounded || bytes <= l.Bytes) {
		l.Bytes, l.Source = bytes, SourceOperator
	}
	return l
}

// Within returns l under --max-request-size, which leaves maxSent bytes for a batch that has sent. 0 means no limit.
func (l Limit) Within(maxSent, sent int) Limit {
	if maxSent == 0 {
		return l
	}
	l.MaxSent, l.Cap = maxSent, min(l.Cap, maxSent)
	if sent > maxSent && maxSent < l.Bytes {
		l.Bytes, l.Source = maxSent, SourceRequest
	}
	return l
}

// WithoutPredictions returns l for a batch that will get no response, so that nothing would correct a predicted size.
func (l Limit) WithoutPredictions() Limit {
	l.ratios, l.correction = nil, 0
	return l
}

// Unsendable reports whether a batch of sent bytes is too large for any request.
func (l Limit) Unsendable(sent int) bool { return l.MaxSent > 0 && sent > l.MaxSent }

// Exceeds reports whether a batch of this size is known to be too large.
func (l Limit) Exceeds(size int) bool { return size >= l.Rejected || size > l.Cap }

// Oversized reports whether a batch is reported as too large, given its error code if it got a response. The
// broker's verdict outranks what is known of the topic, but not the operator's limit.
func (l Limit) Oversized(size int, code int16, responded bool) bool {
	return errcode.TooLarge(code) || size > l.Cap || size > l.Bytes && (!responded || !errcode.Stored(code))
}

// Admits reports whether a batch is known to fit, so that other requests may follow it without waiting.
func (l Limit) Admits(size Size) bool {
	if l.Configs == nil {
		return size.Bytes <= min(l.Safe, l.Cap)
	}
	return size.Most <= l.Safe && size.Bytes <= l.Cap
}

// PieceSize returns the size to cut pieces to. Where the limit is not known closely, the pieces double as
// probes: each size narrows the range, whether the broker accepts it or not.
func (l Limit) PieceSize() int { return min(l.probe(), l.Cap) }

func (l Limit) probe() int {
	if l.Rejected == Unbounded {
		return Unbounded
	}
	justOver := l.likely + l.likely/16
	switch {
	case l.settled():
		return l.Safe
	case l.Safe < l.likely-l.likely/8 && l.likely < l.Rejected:
		return l.likely
	case l.Safe <= l.likely && justOver < l.Rejected:
		return justOver
	case l.Safe < l.Rejected/4:
		return l.Rejected / 2
	default:
		return (l.Safe + l.Rejected) / 2
	}
}

// settled is true when the range is so narrow that another rejection would cost more than it could gain.
func (l Limit) settled() bool { return l.Rejected-l.Safe <= l.Safe/7+1 }

// Below returns l for the rest of one batch, after the broker rejected a piece of a size that l allowed. That happens
// when the broker compresses worse than estimated, and says little about other batches.
func (l Limit) Below(rejected int) Limit {
	if rejected < l.Rejected {
		l.Rejected, l.Safe = rejected, min(l.Safe, rejected/2)
	}
	return l
}
